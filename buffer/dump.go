package buffer

import (
	"cmp"
	"math"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// partBytes bounds a part of a dump, and so the time for which it holds the lock.
const partBytes = 1 << 20

// counters holds the count of sampled rows at largestCount, since a sample that is not journaled is never refused.
func (t *Table) counters(tx *Tx) []uint64 {
	sampled := t.sampled.Load()
	for _, d := range tx.draws {
		if d.table == t {
			sampled += int64(d.n)
		}
	}
	return []uint64{
		uint64(t.oldest), uint64(t.next), uint64(min(sampled, largestCount)), uint64(t.nextFrame),
		math.Float64bits(t.balance), math.Float64bits(float64(t.maxPriority)),
	}
}

// Dump implements Resource. It copies the slots that are in use when it starts. Whatever changes
// in them meanwhile is in the journal, which is replayed on top.
func (t *Table) Dump(work *device.Work, emit func(effect.Change) error) error {
	var start head
	err := dumpPart(work, t, emit, func(*Tx) (w effect.Write, err error) {
		start = t.head
		return w, nil
	})
	rowBytes := t.stride + 4
	for _, n := range t.notes {
		rowBytes += n.width
	}
	rows := max(1, partBytes/rowBytes)
	for from := start.oldest; from < start.next && err == nil; from += rowID(rows) {
		err = dumpPart(work, t, emit, func(tx *Tx) (effect.Write, error) {
			return tx.dumpRows(t, from, min(rows, int(start.next-from)))
		})
	}
	if f := t.frames; f != nil {
		used, count := int(min(start.nextFrame, int64(f.capacity))), max(1, partBytes/(f.width+4))
		for from := 0; from < used && err == nil; from += count {
			err = dumpPart(work, t, emit, func(tx *Tx) (effect.Write, error) {
				return tx.dumpFrames(f, from, min(count, used-from))
			})
		}
	}
	return err
}

// dumpPart queues the copy of a part under the resource's shared lock, and waits for it and emits it after unlocking.
func dumpPart(work *device.Work, r Resource, emit func(effect.Change) error, copyPart func(*Tx) (effect.Write, error)) error {
	defer work.Reset()
	change, err := func() (change effect.Change, err error) {
		tx := &Tx{Work: work}
		defer tx.End()
		if err := tx.Begin(Locks{{r, Read}}); err != nil {
			return change, err
		}
		write, err := copyPart(tx)
		change = effect.Change{Epoch: r.Epoch(), Counters: r.counters(tx)}
		if len(write.Slots) > 0 {
			change.Writes = []effect.Write{write}
		}
		return change, err
	}()
	if err := cmp.Or(err, work.Wait()); err != nil {
		return err
	}
	return emit(change)
}

func (tx *Tx) dumpRows(t *Table, from rowID, n int) (w effect.Write, err error) {
	if w.Slots, err = t.slotRange(tx.Work, from, n); err != nil {
		return w, err
	}
	for i := range t.fields {
		if f := &t.fields[i]; f.stack < 0 {
			if err := tx.dumpColumn(&w, t.columns[f.column].Name, t.ringColumn(f, w.Slots, device.Span{})); err != nil {
				return w, err
			}
		}
	}
	for _, n := range t.notes {
		values, err := n.values(tx.Work, w.Slots)
		if err != nil {
			return w, err
		}
		w.Columns = append(w.Columns, effect.Column{Name: n.name, Data: values.Host})
	}
	return w, nil
}

func (tx *Tx) dumpFrames(f *frames, from, n int) (w effect.Write, err error) {
	if w.Slots, err = device.Scratch[int32](tx.Work, n); err != nil {
		return w, err
	}
	for i := range w.Slots {
		w.Slots[i] = int32(from + i)
	}
	err = tx.dumpColumn(&w, frameColumn, f.column(w.Slots, device.Span{}))
	return w, err
}

// dumpColumn adds to w what a column's slots hold, which is there after the next Wait.
func (tx *Tx) dumpColumn(w *effect.Write, name string, column device.Column) (err error) {
	if column.Batch, err = tx.Work.Alloc(column.Ring.GPU, len(column.Slots)*column.Width); err != nil {
		return err
	}
	if err := tx.Work.Gather([]device.Column{column}); err != nil {
		return err
	}
	data, err := tx.Work.Download(column.Batch)
	w.Columns = append(w.Columns, effect.Column{Name: name, Data: data})
	return err
}
