package buffer

import (
	"maps"
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file has what the ops that give rows have in common, once they have found those rows. A read has two steps:
// it chooses slots for each field, and then makes one gather. Windows, n_step, future and steps differ only in the first.
//
// Such an op takes its parameters from withReadParams, and calls checkRead, giveRead and read.

// withReadParams adds n_step, gamma, steps and pad to an op's own parameters.
func withReadParams(own ParamSet) ParamSet {
	all := own
	all.Defaults.gamma = 0.99
	all.Needs = []Need{
		{"gamma", "n_step", "n_step=1 gives _discount for single steps"},
		{"pad", "steps", "the padding of a window is always zeros"},
	}
	all.ByName = map[string]Param{
		"n_step": intParam(func(p *Params) *int { return &p.nStep }, 1, math.MaxInt64, 1),
		"gamma":  floatParam(func(p *Params) *float64 { return &p.gamma }, 1),
		"steps":  {Parse: parseSteps, IsList: true},
		"pad":    {Parse: parsePad},
	}
	all.Needs = append(all.Needs, own.Needs...)
	maps.Copy(all.ByName, own.ByName)
	return all
}

func (c *Call) checkRead() error {
	definition, p := c.table.definition, c.Params
	if p.nStep > 0 || len(p.future) > 0 {
		if err := checkLookAhead(definition, p); err != nil {
			return err
		}
	}
	return checkSteps(definition, p.steps)
}

// giveRead declares the fields, and the results that n_step, future and steps add.
func (c *Call) giveRead() {
	p, columns, draws := c.Params, c.table.columns, c.batchShape[:1]
	c.giveFields()
	if p.nStep > 0 {
		c.give(column.Discount, draws)
	}
	for _, name := range p.future {
		c.give(columns.Future(columns.ByName[name]), draws)
	}
	c.giveSteps()
}

// read fills in what giveRead has declared. Without windows, firsts is slots. With them, slots has all their rows
// end to end, and firsts the first row of each. A slot of None gives zeros.
func (c *Call) read(slots, firsts []rows.Slot) error {
	if err := c.chooseSteps(firsts); err != nil {
		return err
	}
	if err := c.chooseFutures(firsts); err != nil {
		return err
	}
	if c.Params.nStep > 0 && len(firsts) > 0 {
		return c.gatherTransitions(firsts)
	}
	return c.gatherRows(slots)
}

// gatherRows chooses slots for the fields that come from the rows themselves, and makes the gather.
func (c *Call) gatherRows(slots []rows.Slot) error {
	if err := c.choose(ownRow, slots); err != nil {
		return err
	}
	return c.tx.Gather(c.table.state)
}

// source says which rows a read takes a field from.
type source uint8

const (
	ownRow     source = iota // the row that was drawn or named, or each row of its window
	lastStep                 // the last row of an n-step transition
	everyStep                // all the rows of an n-step transition, which are added up
	namedSteps               // the rows at the offsets that the parameter steps gives
)

func (c *Call) sourceOf(i int) source {
	switch p, field := c.Params, &c.table.columns.All[i]; {
	case len(p.steps) > 0 && p.steps.has(field.Name):
		return namedSteps
	case p.nStep > 0 && field.Role&column.Reward != 0:
		return everyStep
	case p.nStep > 0 && field.Role&(column.Next|column.EndFlag) != 0:
		return lastStep
	}
	return ownRow
}

// choose adds the fields with one source to the next gather. They follow each other there, so a device moves them together.
func (c *Call) choose(from source, slots []rows.Slot) error {
	for i := column.FirstField; c.table.columns.IsField(i); i++ {
		if c.Out.Has(i) && c.sourceOf(i) == from {
			if err := c.table.storage.Read(&c.tx.Tx, i, slots, c.Out[i].Span); err != nil {
				return err
			}
		}
	}
	return nil
}
