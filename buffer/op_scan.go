package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
)

// scan gives rows in the order of their ids, with all that is kept of them. It counts as no draw.
var scan = &Op{
	Name: "scan", Access: Read, Right: access.Read,
	Params: ParamSet{
		Defaults: Params{n: 1000, newest: math.MaxInt64},
		ByName: map[string]Param{
			"n":      intParam(func(p *Params) *int { return &p.n }, 0, math.MaxInt64, -1),
			"newest": intParam(func(p *Params) *int { return &p.newest }, 1, math.MaxInt64, 1),
			"gaps":   {Parse: func(p *Params, text string) error { return parseBool(&p.gaps, text) }},
			"from":   intParam(func(p *Params) *int { return &p.from }, 0, math.MaxInt64, 0),
		},
	},
	check: func(c *Call) error {
		c.batchShape = c.work.Shape(nil, -1) // known only at run time
		return nil
	},
	gives: func(c *Call) {
		c.give(column.ID, c.batchShape)
		c.giveFields()
		for i, part := range c.table.values {
			if part != nil && (c.Params.gaps || i != column.Position && i != column.Gap) {
				c.give(i, c.batchShape)
			}
		}
	},
	run: runScan,
}

func runScan(c *Call) error {
	index := c.table.index
	first := max(index.Before(rows.ID(c.Params.from)), index.Len()-c.Params.newest)
	slots, err := device.Scratch[rows.Slot](c.work, min(c.Params.n, index.Len()-first))
	if err != nil {
		return err
	}
	c.batchShape[0] = len(slots)
	if err := c.allocate(device.Span{}); err != nil {
		return err
	}
	rows.Range(index, first, slots)
	index.IDs(slots, result[rows.ID](c, column.ID))
	c.fillKept(slots)
	return c.gatherRows(slots)
}
