package state

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// writes are a transaction's changes to one set's columns.
//
// A write is put off for as long as possible, because one that nothing fallible follows needs no undo.
// In host memory, where a write cannot fail, that is until Commit. On a GPU it is until Land.
// Only a write that must happen earlier, because something reads or overlaps it, saves what it overwrites.
type writes struct {
	pending     []device.Column
	pendingRows int // see BeforeWrite
	saved       [][]device.Column
	logged      []effect.Write
}

// AnySlots tells BeforeWrite that the next writes may overlap any others.
const AnySlots = 1 << 40

// BeforeWrite must come before each batch of writes to a set that may get several, since the pending
// writes land in one launch and so must not overlap. Rows that follow each other in a ring cannot
// overlap until they outnumber its slots. For other writes, rows is AnySlots.
func (s *Set) BeforeWrite(tx *Tx, rows, slots int) error {
	if s.writes.pendingRows+rows > slots {
		if err := s.writes.flush(tx.Work); err != nil {
			return err
		}
	}
	s.writes.pendingRows += rows
	return nil
}

// queue adds a write. A batch on another GPU is moved; one in host memory goes with the launch.
func (w *writes) queue(work *device.Work, column device.Column) (err error) {
	if column.Batch.GPU != nil {
		if column.Batch, err = work.Move(column.Batch, column.Ring.GPU); err != nil {
			return err
		}
	}
	work.Keep(column.Batch)
	w.pending = append(w.pending, column)
	return nil
}

// log adds a column's new values to the transaction's effects.
func (w *writes) log(slots []int32, name string, data []byte) {
	w.logged = appendColumn(w.logged, slots, effect.Column{Name: name, Data: data})
}

// appendColumn adds the values of one or more slots to some writes. Neighbours with equal slots share them.
func appendColumn(to []effect.Write, slots []int32, column effect.Column) []effect.Write {
	if n := len(to); n == 0 || !sameSlots(to[n-1].Slots, slots) {
		to = append(to, effect.Write{Slots: slots})
	}
	last := &to[len(to)-1]
	last.Columns = append(last.Columns, column)
	return to
}

func sameSlots(a, b []int32) bool { return len(a) == len(b) && (&a[0] == &b[0] || slices.Equal(a, b)) }

// flush makes the pending writes happen now, in a way that can be undone.
func (w *writes) flush(work *device.Work) (err error) {
	if len(w.pending) == 0 {
		return nil
	}
	old := slices.Clone(w.pending)
	for i := range old {
		old[i].Picks, old[i].Bools = nil, false
		if old[i].Batch, err = work.Alloc(old[i].Ring.GPU, old[i].Rows()*old[i].Width); err != nil {
			return err
		}
		work.Keep(old[i].Batch)
	}
	if err := work.Gather(old); err != nil {
		return err
	}
	if err := work.Scatter(w.pending); err != nil {
		return err
	}
	w.saved = append(w.saved, old)
	w.dropPending()
	return nil
}

// Land makes the writes of a transaction's sets that can fail, which are those to a GPU. It leaves the writes
// to host memory for Commit. Unless a journal may yet refuse the transaction, the last launch is the last
// thing that can fail, and so saves nothing for an undo.
func Land(tx *Tx, sets []*Set) (err error) {
	var last *writes
	for _, s := range sets {
		if err := s.eachMirror(func(m *Mirror) error { return m.queue(tx.Work) }); err != nil {
			return err
		}
		switch w := &s.writes; {
		case len(w.pending) == 0:
		case w.pending[0].Ring.GPU == nil:
			_, err = tx.Work.Stream(nil) // opened now, so that Commit cannot fail to
		case tx.Journaled || last != nil:
			err = w.flush(tx.Work)
		default:
			last = w
		}
		if err != nil {
			return err
		}
	}
	if last == nil {
		return nil
	}
	defer last.dropPending()
	return tx.Work.Scatter(last.pending)
}

func (w *writes) commit(work *device.Work) {
	// The fault of a disk stays with the work, whose Wait reports it before the request is answered.
	if err := work.Scatter(w.pending); err != nil && work.Err() == nil {
		panic(fmt.Sprintf("state: a write to host memory failed: %v", err))
	}
	w.reset()
}

func (w *writes) undo(work *device.Work) error {
	defer w.reset()
	for _, old := range slices.Backward(w.saved) {
		if err := work.Scatter(old); err != nil {
			return err
		}
	}
	return nil
}

func (w *writes) dropPending() {
	clear(w.pending)
	w.pending, w.pendingRows = w.pending[:0], 0
}

func (w *writes) reset() {
	w.dropPending()
	w.saved, w.logged = nil, nil
}
