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

// Append adds rows, and gives their ids, which follow each other. A row that its group refuses has -1, and uses no id.
var Append = &Op{
	Name: "append", Access: Write, Right: access.Append,
	Params: ParamSet{
		Defaults: Params{since: -1, groupVersion: -1},
		ByName: map[string]Param{
			"since": intParam(func(p *Params) *int { return &p.since }, 0, math.MaxInt64, 0), "version": versionParam,
			"offline": {Parse: func(p *Params, text string) error { return parseBool(&p.offline, text) }},
		},
	},
	takes: takesFields | takesSettable | takesStream | takesFrames | takesGroups | takesHas,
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
	if err := c.checkRows(); err != nil {
		return err
	}
	return c.checkGrouping()
}

func runAppend(c *Call) error {
	t := c.table
	if err := c.allocate(device.Span{}); err != nil {
		return err
	}
	if err := c.readInputs(); err != nil || c.batchShape[0] == 0 {
		return err
	}
	if err := episode.Validate(c.In); err != nil {
		return t.wrap(err)
	}
	if t.columns.IndexesFrames(c.In) {
		if err := t.storage.Frames.ReadIndex(c.work, c.In); err != nil {
			return t.wrap(err)
		}
	}
	in, err := c.withDefaults()
	if err != nil {
		return err
	}
	if t.groups != nil {
		return c.appendToGroups(in)
	}
	c.numberRows()
	return c.appendRows(in, c.batchShape[0])
}

// numberRows gives every row of an append the next id.
func (c *Call) numberRows() {
	_, next := c.table.index.Bounds()
	ids := result[rows.ID](c, column.ID)
	for i := range ids {
		ids[i] = next + rows.ID(i)
	}
}

// isOffline reports whether an append passes a rate limit by.
func (c *Call) isOffline() bool { return c.Params.offline && c.table.rate.BlocksWriters() }

// appendRows adds one or more rows that have all their tensors, if the gates and the consumers let them in.
func (c *Call) appendRows(in Batch, n int) error {
	t, request := c.table, limiter.Request{Side: limiter.Appending, N: n, Offline: c.isOffline()}
	if err := t.checkFits(in, n); err != nil {
		return t.wrap(err)
	}
	if err := c.admit(request); err != nil {
		return err
	}
	c.tx.appended += n
	if t.timelines.advance(); c.Params.since >= 0 && t.HasEpisodes() {
		since, streams := rows.ID(max(int64(c.Params.since), t.timelines.restored)), elem.View[int64](in[column.Stream].Host)
		t.links.CutBelow(since, streams)
		c.tx.followCutBelow(t, since, streams)
	}
	if c.tx.BeforeAppend != nil && t.HasEpisodes() {
		c.tx.BeforeAppend(elem.View[int64](in[column.Stream].Host), elem.View[int64](in[column.Step].Host))
	}
	_, next := t.index.Bounds()
	if err := c.tx.insertAndFollow(t, in, next, n, request.Offline); err != nil {
		return c.noteHold(err, in, request)
	}
	if t.holdsRows() && !c.skipsLine() {
		return c.takeTurn(request, "")
	}
	return nil
}
