package buffer

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

// writes are a transaction's changes to one resource's rings.
//
// A write is put off for as long as possible, since one that nothing fallible follows needs no undo.
// In host memory, where a write cannot fail, that is until the commit. On a GPU it is the end of Prepare.
// Only a write that must land earlier saves what it overwrites.
type writes struct {
	pending []device.Column
	// pendingRows counts the rows in pending if they are all appended ones, which cannot overlap
	// until they outnumber the slots. Otherwise it is anyRows.
	pendingRows int
	saved       [][]device.Column
	logged      []effect.Write
}

const anyRows = 1 << 40

// queue adds a write. A batch on another GPU is moved; one in host memory goes with the launch.
func (w *writes) queue(work *device.Work, column device.Column) (err error) {
	if column.Batch.GPU != nil {
		if column.Batch, err = work.Move(column.Batch, column.Ring.GPU); err != nil {
			return err
		}
	}
	work.Keep(column.Batch)
	work.Keep(device.HostSpan(elem.Bytes(column.Slots)))
	w.pending = append(w.pending, column)
	return nil
}

// flush makes the pending writes land, in a way that can be undone.
func (w *writes) flush(work *device.Work) (err error) {
	if len(w.pending) == 0 {
		return nil
	}
	old := slices.Clone(w.pending)
	for i := range old {
		if old[i].Batch, err = work.Alloc(old[i].Ring.GPU, old[i].Batch.Size); err != nil {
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

// prepareWrites leaves pending only the writes to host memory, which Commit makes without fail.
// Unless a journal may yet refuse the transaction, its last launch on a GPU saves nothing for an undo.
func (tx *Tx) prepareWrites() (err error) {
	var last *writes
	for r := range tx.changed {
		switch w := &r.base().writes; {
		case len(w.pending) == 0:
		case w.pending[0].Ring.GPU == nil:
			_, err = tx.Work.Stream(nil)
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
	if err := work.Scatter(w.pending); err != nil {
		panic(fmt.Sprintf("buffer: a write to host memory failed: %v", err))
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

// log notes a column's new values for the journal, if there is one.
func (tx *Tx) log(r *resource, slots []int32, name string, values device.Span) error {
	if !tx.Journaled || len(slots) == 0 {
		return nil
	}
	data, err := tx.Work.Download(values)
	if err != nil {
		return err
	}
	tx.Work.Keep(values)
	logged := r.writes.logged
	if n := len(logged); n == 0 || &logged[n-1].Slots[0] != &slots[0] {
		tx.Work.Keep(device.HostSpan(elem.Bytes(slots)))
		logged = append(logged, effect.Write{Slots: slots})
	}
	last := &logged[len(logged)-1]
	last.Columns = append(last.Columns, effect.Column{Name: name, Data: data})
	r.writes.logged = logged
	return nil
}

// write queues a column for its ring, and notes it for the journal.
func (tx *Tx) write(r *resource, name string, column device.Column) (err error) {
	if column.Batch, err = tx.Detach(column.Batch); err != nil {
		return err
	}
	if err := tx.log(r, column.Slots, name, column.Batch); err != nil {
		return err
	}
	return r.writes.queue(tx.Work, column)
}

// undoLog remembers the values that host-side bookkeeping had before a transaction.
type undoLog[T any] []undoEntry[T]

type undoEntry[T any] struct {
	place *T
	was   T
}

func (u *undoLog[T]) set(place *T, value T) {
	*u = append(*u, undoEntry[T]{place, *place})
	*place = value
}

func (u *undoLog[T]) undo() {
	for _, entry := range slices.Backward(*u) {
		*entry.place = entry.was
	}
	u.forget()
}

func (u *undoLog[T]) forget() { *u = emptied(*u) }

// emptied returns s with no elements. It keeps the memory unless an unusual batch has made it large.
func emptied[S ~[]E, E any](s S) S {
	if cap(s) > 1<<18 {
		return nil
	}
	return s[:0]
}
