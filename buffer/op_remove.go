package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// remove takes out the rows or the groups with some ids, and says which of them the table held before the call.
var remove = &Op{
	Name: "remove", Access: Write, Right: access.Change,
	takes: takesIDs | takesGroups,
	check: checkRemove,
	gives: func(c *Call) { c.give(column.Found, c.batchShape) },
	run:   runRemove,
}

func checkRemove(c *Call) error {
	switch {
	case !c.In.Has(column.Group):
		return checkIDs(c)
	case c.In.Has(column.ID):
		return fault.Invalid.Errorf(`remove takes "_id" or "_group", and got both`)
	}
	return c.checkRows()
}

func runRemove(c *Call) error {
	t := c.table
	if c.In.Has(column.Group) {
		return c.eachGroup(t.groups.Has, func(g group.Slot) error { return c.tx.dropGroup(t, g, removed) })
	}
	slots, err := c.lookUp()
	if err != nil {
		return err
	}
	// Each row must be dropped once, and the oldest first.
	ids, err := device.Scratch[rows.ID](c.work, len(slots))
	if err != nil {
		return err
	}
	ids = ids[:0]
	for i, id := range elem.View[rows.ID](c.In[column.ID].Host) {
		if slots[i] != rows.None {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	ids = slices.Compact(ids)
	t.index.Slots(ids, slots)
	return c.tx.removeRows(t, slots[:len(ids)], removed)
}
