package buffer

import (
	"errors"
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// scan gives rows in the order of their ids, with all that is kept of them. It may keep to one episode. It counts as no draw.
var scan = &Op{
	Name: "scan", Access: Read, Right: access.Read,
	Params: ParamSet{
		Defaults: Params{n: 1000, newest: math.MaxInt64},
		Switch:   "episode", SwitchedDefaults: Params{n: math.MaxInt64, newest: math.MaxInt64}, // an episode comes whole
		ByName: map[string]Param{
			"n":       intParam(func(p *Params) *int { return &p.n }, 0, math.MaxInt64, -1),
			"newest":  intParam(func(p *Params) *int { return &p.newest }, 1, math.MaxInt64, 1),
			"gaps":    {Parse: func(p *Params, text string) error { return parseBool(&p.gaps, text) }},
			"from":    intParam(func(p *Params) *int { return &p.from }, 0, math.MaxInt64, 0),
			"episode": {Parse: parseEpisode, Operand: IntegerOperand, Placeholder: func(p *Params) { p.inEpisode = true }, IsID: true},
		},
	},
	check: func(c *Call) error {
		c.batchShape = c.work.Shape(nil, -1) // known only at run time
		if c.Params.inEpisode && !c.table.HasEpisodes() {
			return fault.Invalid.Errorf(`episode needs a table with "episodes", to know which rows follow each other`)
		}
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

func parseEpisode(p *Params, text string) (err error) {
	p.inEpisode = true
	if p.episode, err = schema.ParseInt(text); err != nil {
		return errors.New("want the id of a row")
	}
	return nil
}

func runScan(c *Call) error {
	slots, err := c.scanned()
	if err != nil {
		return err
	}
	c.batchShape[0] = len(slots)
	if err := c.measure(slots); err != nil {
		return err
	}
	if err := c.allocate(device.Span{}); err != nil {
		return err
	}
	c.table.index.IDs(slots, result[rows.ID](c, column.ID))
	c.fillKept(slots)
	return c.gatherRows(slots)
}

// scanned returns the slots of the rows that a scan gives.
func (c *Call) scanned() ([]rows.Slot, error) {
	p, index := c.Params, c.table.index
	first := max(index.Before(rows.ID(p.from)), index.Len()-p.newest)
	if p.inEpisode {
		return c.scannedEpisode(first)
	}
	slots, err := device.Scratch[rows.Slot](c.work, min(p.n, index.Len()-first))
	if err != nil {
		return nil, err
	}
	return rows.Range(index, first, slots), nil
}

// scannedEpisode is scanned for the rows of one episode, among the table's rows from a rank on.
func (c *Call) scannedEpisode(first int) ([]rows.Slot, error) {
	t, p := c.table, c.Params
	member := [1]rows.Slot{}
	t.index.Slots([]rows.ID{rows.ID(p.episode)}, member[:])
	if member[0] == rows.None || first == t.index.Len() || c.Lost != nil && c.Lost(int64(p.episode)) {
		return nil, nil
	}
	return t.links.Episode(c.work, member[0], t.index.At(first), p.n)
}
