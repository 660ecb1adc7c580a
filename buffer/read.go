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
	if err := checkSteps(definition, p.steps); err != nil {
		return err
	}
	return c.checkRaggedRead()
}

// giveRead declares the fields, the rows' groups, and the results that n_step, future and steps add.
func (c *Call) giveRead() {
	p, columns, draws := c.Params, c.table.columns, c.batchShape[:1]
	c.giveFields()
	if c.table.groups != nil {
		c.give(column.Group, draws)
		c.give(column.Version, draws)
	}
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
	if groups := c.table.groups; groups != nil {
		groups.Get(firsts, c.Out[column.Group].Host)
		groups.Versions().Get(firsts, c.Out[column.Version].Host)
	}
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

// sourceOf returns the source of a field, or of a _length, which is that of its axis's first field.
func (c *Call) sourceOf(i int) source {
	if of := c.table.columns.All[i].Of; of != nil {
		i = of[0]
	}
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
		if c.wants(i) && c.sourceOf(i) == from {
			if err := c.chooseField(i, slots); err != nil {
				return err
			}
		}
	}
	for _, axis := range c.table.storage.Axes {
		if c.sourceOf(axis.Length) == from {
			axis.Get(slots, c.Out[axis.Length].Host)
		}
	}
	return nil
}

// wants reports whether a field or its _has is among the results.
func (c *Call) wants(i int) bool {
	field := &c.table.columns.All[i]
	return c.Out.Has(i) || field.Late && c.Out.Has(field.Has)
}

// chooseField adds a field of some rows to the next gather, and fills in its _has.
func (c *Call) chooseField(i int, slots []rows.Slot) (err error) {
	t, having := c.table, slots
	if field := &t.columns.All[i]; field.Late {
		if having, err = t.late.Having(c.work, i, slots); err != nil {
			return err
		}
		c.fillHeld(field.Has, having)
	}
	if !c.Out.Has(i) {
		return nil
	}
	return t.storage.ReadSome(&c.tx.Tx, i, slots, having, c.Out[i].Span)
}
