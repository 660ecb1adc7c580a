package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
)

// expire drops every group below a version, and keeps such groups from being opened.
var expire = &Op{
	Name: "expire", Access: Write, Right: access.Change,
	Params: ParamSet{
		Required: "below",
		ByName:   map[string]Param{"below": intParam(func(p *Params) *int { return &p.below }, math.MinInt64, math.MaxInt64, 0)},
	},
	check: func(c *Call) error { return c.needGroups(c.Op.Name) },
	gives: func(*Call) {}, // nothing, but it is a node
	run: func(c *Call) error {
		t, below := c.table, int64(c.Params.below)
		if below <= t.groups.Floor() {
			return nil
		}
		t.groups.SetFloor(below)
		for g := t.groups.Stale(); g != rows.None; g = t.groups.Stale() {
			if err := c.tx.dropGroup(t, g, t.unlessSpent(g, stale)); err != nil {
				return err
			}
		}
		return nil
	},
}
