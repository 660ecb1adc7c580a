package buffer

import (
	"math"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// This file has what ops do for ragged fields. A ragged result's size depends on its rows, so those are measured before it gets its memory.

func sum(lengths []int64) (steps int) {
	for _, n := range lengths {
		steps += int(n)
	}
	return steps
}

// stepsIn returns the steps that an append, with all its tensors, has on an axis.
func stepsIn(in Batch, axis *storage.Axis) int { return sum(elem.View[int64](in[axis.Length].Host)) }

// readLengths moves the inputs' _length and _has tensors to the host, and checks the ragged fields and strings against them.
func (c *Call) readLengths() (err error) {
	columns := c.table.columns
	for i := columns.Extras; i < columns.Frames.Index && err == nil; i++ {
		if c.In.Has(i) {
			c.In[i].Span, err = c.work.Move(c.In[i].Span, nil)
		}
	}
	for _, axis := range c.table.storage.Axes {
		if err == nil && c.In.Has(axis.Length) {
			err = c.table.wrap(c.checkAxis(axis))
		}
	}
	return err
}

func (c *Call) checkAxis(axis *storage.Axis) error {
	columns, lengths := c.table.columns, elem.View[int64](c.In[axis.Length].Host)
	most := axis.Max
	if c.Mixed { // checkLengthsKept sees to the table's own rows
		most = math.MaxInt32
	}
	if err := columns.CheckLengths(c.In, axis.Length, lengths, most); err != nil {
		return err
	}
	if field, ok := columns.ByName[axis.Name]; ok && columns.All[field].IsString && c.In.Has(field) {
		text, err := device.Read[byte](c.work, c.In[field].Span)
		if err != nil {
			return err
		}
		return columns.CheckText(field, text, lengths)
	}
	return nil
}

// checkLengthsKept refuses inputs that would change the length of a row in slots.
func (c *Call) checkLengthsKept(slots []rows.Slot) error {
	t := c.table
	for _, axis := range t.storage.Axes {
		for i, length := range elem.View[int64](c.In[axis.Length].Host) {
			if slots[i] != rows.None && int(length) != axis.Len(slots[i]) {
				return t.wrap(fault.Invalid.Errorf("row %d has a length of %d on the axis %q, which cannot change, and %s would give it %d",
					t.index.ID(slots[i]), axis.Len(slots[i]), axis.Name, t.columns.NamesOn(c.In, axis.Length), length))
			}
		}
	}
	return nil
}

// checkRaggedRead refuses a read that would give the fields of one axis different lengths, or that could not say which rows lack a field.
func (c *Call) checkRaggedRead() error {
	columns, p := c.table.columns, c.Params
	for _, s := range p.steps {
		if columns.All[columns.ByName[s.field]].IsRagged() {
			return fault.Invalid.Errorf("steps: %q is ragged or a string; a table with a sequence gives whole windows of those", s.field)
		}
	}
	for _, name := range p.future {
		if field := &columns.All[columns.ByName[name]]; field.IsRagged() || field.Late {
			return fault.Invalid.Errorf("future: %q is ragged, a string or late, and only other fields can come from a later row", name)
		}
	}
	for _, length := range columns.Lengths {
		axis := &columns.All[length]
		if i := slices.IndexFunc(axis.Of, func(field int) bool { return c.sourceOf(field) != c.sourceOf(length) }); i >= 0 {
			return fault.Invalid.Errorf("n_step takes %q and %q from different rows, so they cannot share the axis %q",
				columns.All[axis.Of[0]].Name, columns.All[axis.Of[i]].Name, axis.Axis)
		}
	}
	return nil
}

// measure counts the steps that a read of some rows has on each axis. It must come before allocate.
func (c *Call) measure(slots []rows.Slot) error {
	t := c.table
	if len(t.storage.Axes) == 0 {
		return nil
	}
	c.steps = make([]int, len(t.storage.Axes))
	for i, axis := range t.storage.Axes {
		read := slots
		if c.sourceOf(axis.Length) == lastStep && len(slots) > 0 {
			transitions, err := t.links.Transitions(c.work, slots, c.Params.nStep, c.Params.gamma, nil)
			if err != nil {
				return err
			}
			read = transitions.Lasts
		}
		c.steps[i] = axis.Steps(read)
	}
	return nil
}

// stepsOf returns the length of a ragged result: -1 while a graph is compiled, and 0 until it has been measured.
func (c *Call) stepsOf(field *column.Column) int {
	switch {
	case c.tx == nil:
		return -1
	case c.steps == nil:
		return 0
	}
	return c.steps[field.Length-c.table.columns.Extras]
}
