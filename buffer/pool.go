package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// insertInPool is insert for a table in which any row may make way. It is given the slots that the pool has placed.
func (t *Table) insertInPool(tx *state.Tx, in Batch, slots []rows.Slot, offline bool) error {
	if err := tx.Work.Charge(len(slots) * t.pool.UndoBytes()); err != nil {
		return err
	}
	if err := t.state.BeforeWrite(tx, state.AnySlots, t.definition.Capacity); err != nil {
		return err
	}
	// The rows that find empty slots go in by chunks. The others go in one by one, since each choice depends on the last.
	_, first := t.pool.Bounds()
	fitting, earning := min(len(slots), t.pool.Free()), 0
	for from, count := 0, 0; from < len(slots); from += count {
		var earns bool
		if earns, count = t.rate.Earns(max(1, fitting-from)); earns && !offline {
			earning += count
		}
		chunk := slots[from : from+count]
		if from >= fitting {
			if chunk[0] = t.eviction.Choose(t.priorityOf(in, from)); chunk[0] == rows.None {
				t.pool.SkipTo(first + rows.ID(from+1))
				continue
			}
			t.drop(chunk, rows.Overwritten)
		}
		t.pool.Insert(chunk)
		for _, part := range t.parts {
			part.Added(in, from, chunk)
		}
	}
	t.rate.Appended(earning)
	return t.writeHeld(tx, in, slots, first)
}

// priorityOf returns the priority of a row that is about to be appended. It counts as set, whether or not the row is kept.
func (t *Table) priorityOf(in Batch, row int) float32 {
	switch {
	case t.priority == nil:
		return 0
	case in.Has(column.Priority):
		priority := elem.View[float32](in[column.Priority].Host)[row]
		t.priority.Raise(priority)
		return priority
	}
	return t.priority.Largest()
}

// writeHeld stores those rows of a batch that the pool holds. The others reach neither the device nor the log.
func (t *Table) writeHeld(tx *state.Tx, in Batch, slots []rows.Slot, first rows.ID) error {
	picks, err := device.Scratch[int32](tx.Work, len(slots))
	if err != nil {
		return err
	}
	held := 0
	for i, slot := range slots {
		if slot != rows.None && t.pool.ID(slot) == first+rows.ID(i) {
			slots[held], picks[held] = slot, int32(i)
			held++
		}
	}
	switch held {
	case 0:
		return nil
	case len(slots):
		return t.storage.Write(tx, in, slots)
	}
	return t.storage.WritePicked(tx, in, slots[:held], picks[:held])
}
