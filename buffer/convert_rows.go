package buffer

import (
	"bytes"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// This file has the steps of a Conversion that move rows. Each runs with the original locked, and if the new table
// is a ring, when that has no row that the original lacks.

// copyNext adds the next rows of the original to the new table.
func (c *Conversion) copyNext(tx *state.Tx) error {
	index := c.from.index
	first := index.Before(c.next)
	n := min(c.stepRows, index.Len()-first)
	if !c.frozen {
		n = min(n, c.owed)
	}
	slots, ids := rows.Range(index, first, make([]rows.Slot, n)), make([]rows.ID, n)
	index.IDs(slots, ids)
	return c.copyRows(tx, ids, slots)
}

// copyRows adds some rows of the original to the new table. Their ids rise, and there is at least one.
func (c *Conversion) copyRows(tx *state.Tx, ids []rows.ID, slots []rows.Slot) error {
	c.next, c.owed = max(c.next, ids[len(ids)-1]+1), c.owed-len(ids)
	fields := slices.DeleteFunc(c.fieldsByRow(), func(field int) bool { return c.to.storage.TakesFrames(c.from.storage, field) })
	in, err := c.read(tx, slots, fields)
	if err != nil {
		return err
	}
	sharer, err := c.readAhead(tx.Work, in, slots)
	if err != nil {
		return err
	}
	placed := c.place(ids, slots)
	if err := c.placeOnAxes(slots, placed); err != nil {
		return err
	}
	c.insert(in, ids, slots, placed, sharer)
	if c.copyProgress(slots, placed); sharer != nil {
		if err := sharer.Write(tx); err != nil {
			return err
		}
		if err := c.to.storage.Frames.CheckKeptAll(c.from.storage); err != nil {
			return err
		}
	}
	return c.to.storage.Write(tx, in, placed)
}

// fieldsByRow returns the new table's fields that a row gets as it is added: all but those that it lacks, and those that go by steps.
func (c *Conversion) fieldsByRow() (fields []int) {
	for i := column.FirstField; c.to.columns.IsField(i); i++ {
		field := &c.to.columns.All[i]
		if _, exists := c.from.columns.ByName[field.Name]; (exists || !field.Late) && !c.goesBySteps(i) {
			fields = append(fields, i)
		}
	}
	return fields
}

// read returns the rows in some slots of the original as a batch for the new table: some of its fields,
// and the values that both tables keep.
func (c *Conversion) read(tx *state.Tx, slots []rows.Slot, fields []int) (in Batch, err error) {
	in = make(Batch, len(c.to.columns.All))
	allocate := func(gpu device.Device, i int) error {
		spec := c.to.columns.All[i].Spec
		in[i], err = tx.Work.Array(gpu, spec.DType, tx.Work.Shape([]int{len(slots)}, spec.Shape...))
		return err
	}
	for _, i := range []int{column.Priority, column.Stream, column.Position} {
		if c.from.values[i] != nil && c.to.values[i] != nil {
			if err := allocate(nil, i); err != nil {
				return nil, err
			}
			c.from.values[i].Get(slots, in[i].Host)
		}
	}
	for _, i := range fields {
		if was, exists := c.from.columns.ByName[c.to.columns.All[i].Name]; !exists {
			err = fillDefault(tx.Work, c.to.columns, in, i, len(slots))
		} else if allocate(c.from.storage.GPU(), i) == nil {
			err = c.from.storage.Read(tx, was, slots, in[i].Span)
		}
		if err != nil {
			return nil, err
		}
	}
	return in, tx.Gather(c.from.state)
}

// readAhead is Table.readAhead for the rows in some slots of the original.
func (c *Conversion) readAhead(work *device.Work, in Batch, slots []rows.Slot) (sharer storage.Sharer, err error) {
	t := c.to
	if t.links == nil {
		return nil, nil
	}
	err = t.links.ReadBatch(work, in, len(slots), func() (err error) {
		if t.storage.Frames != nil {
			sharer, err = t.storage.Frames.MatchCopied(work, in, c.from.storage, slots, t.links)
		}
		return err
	})
	switch {
	case err != nil:
	case t.HasEpisodes() && !c.from.HasEpisodes(): // nothing says which of these rows follow each other
		t.links.SeparateBatch()
	case c.from.links != nil:
		t.links.CopyFlags(c.from.links, slots)
	}
	return sharer, err
}

// insert is Table.insert for rows that have their ids, and their new slots in placed.
func (c *Conversion) insert(in Batch, ids []rows.ID, slots, placed []rows.Slot, sharer storage.Sharer) {
	t, resegments := c.to, c.resegments()
	for from, to := 0, 0; from < len(ids); from = to {
		// Rows go in together for as long as their ids follow each other, and none depends on the one before.
		for to++; to < len(ids) && ids[to] == ids[to-1]+1 && sharer == nil && !resegments; {
			to++
		}
		if t.skipTo(ids[from]); sharer != nil {
			t.evictBelow(sharer.Place(from, placed[from]))
		}
		if resegments {
			elem.View[int64](in[column.Position].Host)[from] = t.links.Resegment(c.from.links, slots[from])
		}
		t.index.Insert(placed[from:to])
		for _, part := range t.parts {
			part.Added(in, from, placed[from:to])
		}
	}
}

// place chooses the slots of some rows in the new table.
func (c *Conversion) place(ids []rows.ID, slots []rows.Slot) (placed []rows.Slot) {
	t := c.to
	if t.pool != nil && c.from.pool != nil && c.from.definition.Capacity <= t.definition.Capacity {
		return slots // a prioritized draw depends on them, and a seed must give the same batch
	}
	if placed = make([]rows.Slot, len(ids)); t.pool != nil {
		t.pool.Place(placed)
		return placed
	}
	t.skipTo(ids[0])
	for i, id := range ids {
		placed[i] = t.ring.Slot(id)
	}
	return placed
}

// skipTo makes an id the next one, though no rows have come for those before it.
func (t *Table) skipTo(id rows.ID) {
	if t.pool != nil {
		t.pool.SkipTo(id)
	} else {
		t.ring.SkipTo(id)
	}
}

// resegments reports whether both tables have episodes, and their segments end at different rows.
func (c *Conversion) resegments() bool {
	a, b := c.from.definition, c.to.definition
	return a.Episodes != nil && b.Episodes != nil && (!a.Episodes.EndAlike(b.Episodes) || a.Crosses() != b.Crosses())
}

// copyChanged brings up to date the rows in some slots of the original. Those that are new are left for copyNext.
func (c *Conversion) copyChanged(tx *state.Tx, changed changedRows) error {
	t := c.to
	var ids []rows.ID
	var slots []rows.Slot
	for _, slot := range changed.slots {
		if slot != rows.None && c.from.index.Has(slot) {
			ids, slots = append(ids, c.from.index.ID(slot)), append(slots, slot)
		}
	}
	placed, n := make([]rows.Slot, len(ids)), 0
	t.index.Slots(ids, placed)
	for i, id := range ids {
		if id >= c.floor {
			c.owed++
		}
		if placed[i] != rows.None {
			slots[n], placed[n] = slots[i], placed[i]
			n++
		}
	}
	if slots, placed = slots[:n], placed[:n]; n == 0 {
		return nil
	}
	in, err := c.read(tx, slots, changed.fields)
	if err != nil {
		return err
	}
	if in.Has(column.Priority) {
		t.priority.Put(placed, in[column.Priority].Host)
	}
	if t.links != nil && c.from.links != nil {
		t.links.CopyGaps(c.from.links, slots, placed)
	}
	c.copyProgress(slots, placed)
	for _, field := range changed.fields {
		if err := c.checkFixed(tx, field, placed, in[field].Span); err != nil {
			return err
		}
	}
	return t.storage.Write(tx, in, placed)
}

// checkFixed refuses new values of a field that the original lets clients update, and the new table does not.
func (c *Conversion) checkFixed(tx *state.Tx, field int, placed []rows.Slot, values device.Span) error {
	const fixed = column.Stacked | column.EndFlag
	name := c.to.columns.All[field].Name
	if c.to.columns.All[field].Role&fixed == 0 || c.from.columns.All[c.from.columns.ByName[name]].Role&fixed != 0 {
		return nil
	}
	kept, err := c.to.readField(tx, field, placed)
	if err != nil {
		return err
	}
	if err := tx.Gather(c.to.state); err != nil {
		return err
	}
	was, err := device.Read[byte](tx.Work, kept.Span)
	if err != nil {
		return err
	}
	is, err := device.Read[byte](tx.Work, values)
	if err == nil && !bytes.Equal(was, is) {
		err = fault.Conflict.Errorf("field %q was updated during the copy, and as frames or as an end flag it cannot be; stop those updates first", name)
	}
	return err
}
