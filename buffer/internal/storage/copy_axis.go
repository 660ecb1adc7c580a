package storage

import (
	"sort"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// This file carries an axis over from one table to a copy.
//
// Steps keep their numbers: how many the original stored before each. So they go from ring to ring whichever rows they
// belong to, before or after those, and which rows fit does not depend on when each was copied.

// FirstFitting returns the lowest id from which an original's rows fit this axis.
func (a *Axis) FirstFitting(original *Axis) rows.ID {
	ring := original.ring
	oldest, next := ring.Bounds()
	if original.Used() <= a.Capacity {
		return oldest
	}
	if rank := sort.Search(ring.Len(), func(rank int) bool { return original.UsedFrom(ring.Slot(ring.At(rank))) <= a.Capacity }); rank < ring.Len() {
		return ring.At(rank)
	}
	return next
}

// CheckLength returns fault.Conflict if a row of an original is longer than this axis allows.
func (a *Axis) CheckLength(original *Axis, row rows.Slot) error {
	if length := original.Len(row); length > a.Max {
		return fault.Conflict.Errorf(`row %d has %d steps on the axis %q, whose max would be %d; in "ragged", give it a larger one, or remove the row`,
			original.ring.ID(row), length, a.Name, a.Max)
	}
	return nil
}

// CopyExtents gives some rows the steps that they have in an original, where each lies in the slot beside it in from.
func (a *Axis) CopyExtents(original *Axis, from, slots []rows.Slot) error {
	for i, slot := range slots {
		if err := a.CheckLength(original, from[i]); err != nil {
			return err
		}
		a.extents.Set(slot, original.extents.At(from[i]))
	}
	return nil
}

// TakeOver makes an axis go on from where an original is, all of whose rows and steps have been copied.
func (a *Axis) TakeOver(original *Axis) { a.stored.Set(original.stored.Get()) }

// AddExtents is CopyExtents for an axis that the original lacks, on which each row gets the same length. It displaces no row.
func (a *Axis) AddExtents(slots []rows.Slot, length int64) error {
	stored := a.stored.Get()
	if int64(a.Used())+length*int64(len(slots)) > int64(a.Capacity) {
		return fault.Conflict.Errorf(`the axis %q has no room for a default of %d bytes in each row; in "ragged", give it a capacity of %d`,
			a.Name, length, length*int64(a.overflow.tableCapacity()))
	}
	for _, slot := range slots {
		a.extents.Set(slot, extent{stored, length})
		stored += length
	}
	a.stored.Set(stored)
	return nil
}

// StepSource says where a field of a copy gets its steps: from a field of the original, or else from its default.
type StepSource struct {
	Field, From int // columns
	Default     []byte
}

// CopySteps copies the steps that lie in some runs of an original's slots, less those that this ring has no room for.
func (a *Axis) CopySteps(tx *state.Tx, original *Axis, runs []device.Extent, sources []StepSource) error {
	from, to, steps := a.mapRuns(original, runs)
	if steps == 0 {
		return nil
	}
	extents, err := a.set.Extents(tx, to)
	if err != nil {
		return err
	}
	for _, source := range sources {
		var batch device.Span
		field := a.fields[source.Field]
		if size := steps * field.With(nil, batch).Width; source.Default != nil {
			batch, err = tx.Work.Alloc(nil, size)
			elem.Repeat(batch.Host, source.Default)
		} else if batch, err = tx.Work.Alloc(original.fields[source.From].Span().GPU, size); err == nil {
			err = tx.Work.Gather([]device.Column{original.fields[source.From].WithExtents(from, batch)})
		}
		if err == nil {
			err = field.WriteExtents(tx, extents, batch)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// mapRuns returns where the steps in some runs of an original's slots lie, there and here, and how many this ring has room for.
func (a *Axis) mapRuns(original *Axis, runs []device.Extent) (from, to []device.Extent, steps int) {
	stored := original.stored.Get()
	least, lap := max(0, stored-int64(min(a.Capacity, original.Capacity))), stored-int64(original.slotOf(stored))
	for _, run := range runs {
		for _, base := range [...]int64{lap, lap - int64(original.Capacity)} { // the number of slot 0, in this lap and the one before
			first := base + int64(run.Slot)
			for step, end := max(first, least), min(first+int64(run.Count), stored); step < end; {
				count := min(int(end-step), a.Capacity-a.slotOf(step))
				from = append(from, device.Extent{Slot: int32(step - base), Count: int32(count)})
				to = append(to, device.Extent{Slot: int32(a.slotOf(step)), Count: int32(count)})
				step, steps = step+int64(count), steps+count
			}
		}
	}
	return from, to, steps
}
