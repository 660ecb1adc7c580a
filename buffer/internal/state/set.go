// Package state holds what a table or a variable keeps. A piece of state is declared once, as a member of
// a [Set], and that declaration gives it undo, logging, dump and replay.
//
// In host memory the members are [Value], [Array], [Sparse], [Saved] and [Derived]. A [Column] lies on the set's device,
// and a [Mirror] on its GPU. A member with a name, or with a counter's number, is stored. The others are only undone,
// and whoever declares them works them out again after a replay.
package state

import (
	"errors"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// Set is the state of one table or variable. Declare its members, then call Reserve.
//
// The first change to a member begins a transaction, which ends with Prepare and Commit, or with Undo.
// The caller holds an exclusive lock for all of that, and a shared one to read.
type Set struct {
	host, device device.Device
	memory       memory

	counters []counter
	domains  []*Domain
	derived  []*Derived
	mirrors  []*Mirror
	backlogs []*Backlog

	changed   bool
	dirty     []member // those that the transaction has changed
	writes    writes
	untracked bool
}

// member is a piece of state in host memory that a transaction has changed.
type member interface {
	// forget drops what was saved for an undo, so that the next change makes the member dirty again.
	forget()
	undo()
}

// counter is a stored number. The zero counter stores 0.
type counter struct {
	save func() uint64
	load func(uint64)
}

// NewSet returns an empty set that is stored with the given number of counters.
func NewSet(host, dev device.Device, counters int) *Set {
	return &Set{host: host, device: dev, counters: make([]counter, counters)}
}

// Counter stores a number that is not a Value, and so is never undone.
func (s *Set) Counter(number int, save func() uint64, load func(uint64)) {
	s.counters[number] = counter{save, load}
}

func (s *Set) saveCounters() []uint64 {
	saved := make([]uint64, len(s.counters))
	for i, c := range s.counters {
		if c.save != nil {
			saved[i] = c.save()
		}
	}
	return saved
}

// track marks a member dirty, and reports whether it should save its old values.
func (s *Set) track(m member) bool {
	if !s.untracked {
		s.changed, s.dirty = true, append(s.dirty, m)
	}
	return !s.untracked
}

// Untracked makes changes outside any transaction: they are not logged and cannot be undone.
func (s *Set) Untracked(change func() error) error {
	s.untracked = true
	defer func() { s.untracked = false }()
	if err := change(); err != nil {
		return err
	}
	return s.eachMirror((*Mirror).fill)
}

func (s *Set) eachMirror(do func(*Mirror) error) error {
	for _, m := range s.mirrors {
		if err := do(m); err != nil {
			return err
		}
	}
	return nil
}

// Changed reports whether a transaction has begun.
func (s *Set) Changed() bool { return s.changed }

// Prepare returns what a journal must keep of the transaction. The result is complete once the work's
// downloads are, and valid until Commit or Undo.
func (s *Set) Prepare(tx *Tx) (effect.Change, error) {
	for _, m := range s.dirty {
		if a, ok := m.(interface{ log(*Tx) error }); ok {
			if err := a.log(tx); err != nil {
				return effect.Change{}, err
			}
		}
	}
	return effect.Change{Counters: s.saveCounters(), Writes: s.writes.logged}, nil
}

// Commit makes the transaction final. It follows [Land].
func (s *Set) Commit(tx *Tx) {
	if len(s.backlogs) > 0 {
		s.touchDirty()
	}
	s.writes.commit(tx.Work)
	s.end()
}

// Undo takes the transaction back. If it fails, a device has refused, and its columns are in doubt.
func (s *Set) Undo(tx *Tx) error {
	for _, m := range s.dirty {
		m.undo()
	}
	s.Refresh()
	s.end()
	return s.writes.undo(tx.Work)
}

func (s *Set) end() {
	for _, m := range s.dirty {
		m.forget()
	}
	s.changed, s.dirty = false, s.dirty[:0]
}

// Check returns an error if a transaction has been left unfinished, or a mirror is wrong.
func (s *Set) Check() error {
	if s.changed || len(s.dirty)+len(s.writes.pending)+len(s.writes.saved)+len(s.writes.logged) > 0 ||
		slices.ContainsFunc(s.derived, (*Derived).isDirty) {
		return errors.New("a transaction was neither committed nor undone")
	}
	return s.eachMirror((*Mirror).check)
}

// emptied returns s with no elements. It keeps the memory unless an unusual batch has made it large.
func emptied[S ~[]E, E any](s S) S {
	if cap(s) > 1<<18 {
		return nil
	}
	return s[:0]
}
