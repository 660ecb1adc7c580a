package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/episode"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// Append adds rows, and gives their ids, which follow each other.
var Append = &Op{
	Name: "append", Access: Write, Right: access.Append,
	Params: ParamSet{
		Defaults: Params{since: -1},
		ByName:   map[string]Param{"since": intParam(func(p *Params) *int { return &p.since }, 0, math.MaxInt64, 0)},
	},
	takes: takesFields | takesSettable | takesStream | takesFrames,
	check: checkAppend,
	gives: func(c *Call) { c.give(column.ID, c.batchShape) },
	run:   runAppend,
}

func checkAppend(c *Call) error {
	t := c.table
	if err := checkSomeField(t.columns, c.In); err != nil {
		return err
	}
	if !c.In.Any() {
		return c.checkRows()
	}
	if err := t.columns.CheckFields(c.In); err != nil {
		return err
	}
	if t.definition.Episodes != nil && !c.In.Has(column.Stream) && t.Rows(c.In) != 0 {
		return fault.Invalid.Errorf(`"_stream" is missing: with episodes, every row needs the number of its actor or environment`)
	}
	return c.checkRows()
}

func runAppend(c *Call) error {
	n := c.batchShape[0]
	if err := c.allocate(device.Span{}); err != nil || n == 0 {
		return err
	}
	if err := c.readInputs(); err != nil {
		return err
	}
	if err := episode.Validate(c.In); err != nil {
		return c.table.wrap(err)
	}
	if c.table.columns.IndexesFrames(c.In) {
		if err := c.table.storage.Frames.ReadIndex(c.work, c.In); err != nil {
			return c.table.wrap(err)
		}
	}
	if err := c.admit(limiter.Request{Side: limiter.Appending, N: n}); err != nil {
		return err
	}
	in, err := c.withDefaults()
	if err != nil {
		return err
	}
	_, next := c.table.index.Bounds()
	ids := result[rows.ID](c, column.ID)
	for i := range ids {
		ids[i] = next + rows.ID(i)
	}
	c.tx.appended += n
	t := c.table
	if t.timelines.advance(); c.Params.since >= 0 && t.HasEpisodes() {
		since, streams := rows.ID(max(int64(c.Params.since), t.timelines.restored)), elem.View[int64](c.In[column.Stream].Host)
		t.links.CutBelow(since, streams)
		c.tx.followCutBelow(t, since, streams)
	}
	if c.tx.BeforeAppend != nil && t.HasEpisodes() {
		c.tx.BeforeAppend(elem.View[int64](c.In[column.Stream].Host), elem.View[int64](c.In[column.Step].Host))
	}
	return c.tx.insertAndFollow(t, in, next, n)
}
