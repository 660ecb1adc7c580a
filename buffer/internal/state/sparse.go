package state

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Sparse logs and dumps a value that only a few of a domain's slots have, and reserves no memory.
// Its owner keeps the values, and undoes changes to them. T must hold no pointers.
//
// That a slot has lost its value is not stored, so the owner must be able to tell that from other members.
type Sparse[T any] struct {
	column   storedColumn
	get      func(slot int32) T
	changed  []int32
	replayed *Array[T] // it has values only between a replay and TakeReplayed
	set      *Set
}

// NewSparse declares a stored column by which slots have a value, and how to get it.
func NewSparse[T any](d *Domain, name string, has func(slot int32) bool, get func(slot int32) T) *Sparse[T] {
	s := &Sparse[T]{set: d.set, get: get, replayed: NewLazyArray[T](d, "")}
	s.column = storedColumn{name: name, width: elem.Size[T](), read: s.read, replay: s.replayed.replay, has: has}
	d.stored = append(d.stored, s.column)
	return s
}

// Changed says that some slots may have new values.
func (s *Sparse[T]) Changed(slots []int32) {
	if len(slots) > 0 && (len(s.changed) > 0 || s.set.track(s)) {
		s.changed = append(s.changed, slots...)
	}
}

// TakeReplayed returns the last value that was replayed into each slot, or nil if none was, and forgets them.
func (s *Sparse[T]) TakeReplayed() (values []T) {
	values, s.replayed.values = s.replayed.values, nil
	return values
}

func (s *Sparse[T]) undo()   {}
func (s *Sparse[T]) forget() { s.changed = emptied(s.changed) }

func (s *Sparse[T]) log(tx *Tx) (err error) {
	s.set.writes.logged, err = s.column.appendTo(s.set.writes.logged, tx.Work, s.changed)
	return err
}

func (s *Sparse[T]) read(work *device.Work, slots []int32) ([]byte, error) {
	values, err := device.Scratch[T](work, len(slots))
	for i := range values {
		values[i] = s.get(slots[i])
	}
	return elem.Bytes(values), err
}
