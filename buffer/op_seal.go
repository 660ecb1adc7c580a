package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/internal/access"
)

// seal ends open groups as their timeout would, and says which of them were open.
var seal = &Op{
	Name: "seal", Access: Write, Right: access.Append,
	takes: takesGroups,
	check: func(c *Call) error {
		if err := c.needGroups(c.Op.Name); err != nil {
			return err
		}
		return c.checkRows()
	},
	gives: func(c *Call) { c.give(column.Found, c.batchShape) },
	run: func(c *Call) error {
		groups := c.table.groups
		c.tx.unrepeatable = true
		return c.eachGroup(func(g group.Slot) bool { return !groups.IsSealed(g) }, func(g group.Slot) error {
			groups.Seal(g)
			return nil
		})
	},
}
