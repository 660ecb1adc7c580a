package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
)

// open makes empty groups, and gives their ids.
var open = &Op{
	Name: "open", Access: Write, Right: access.Append,
	Params: ParamSet{
		Defaults: Params{n: 1},
		ByName:   map[string]Param{"n": intParam(func(p *Params) *int { return &p.n }, 0, math.MaxInt32, -1), "version": versionParam},
	},
	check: func(c *Call) error {
		c.batchShape = c.work.Shape(nil, c.Params.n)
		return c.needGroups(c.Op.Name)
	},
	gives: func(c *Call) { c.give(column.Group, c.batchShape) },
	run: func(c *Call) error {
		if err := c.admitGroups(c.Params.n); err != nil {
			return err
		}
		if err := c.allocate(device.Span{}); err != nil {
			return err
		}
		slots, err := c.openGroups(c.Params.n)
		for i, ids := 0, result[int64](c, column.Group); i < len(ids) && err == nil; i++ {
			ids[i] = c.table.groups.ID(slots[i])
		}
		c.tx.unrepeatable = true
		return err
	},
}

// versionParam is the version of the groups that a call opens.
var versionParam = intParam(func(p *Params) *int { return &p.groupVersion }, 0, math.MaxInt64, 0)
