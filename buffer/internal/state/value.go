package state

import (
	"math"
	"slices"
)

// Value is a single value.
type Value[T any] struct {
	set      *Set
	now, was T
	dirty    bool
}

// NewValue declares a value that is not stored.
func NewValue[T any](s *Set, initial T) *Value[T] { return &Value[T]{set: s, now: initial} }

// NewCount declares an integer that starts at 0, and is stored as the counter with the given number.
func NewCount[T ~int64](s *Set, counter int) *Value[T] {
	v := NewValue[T](s, 0)
	s.Counter(counter, func() uint64 { return uint64(v.now) }, func(bits uint64) { v.now = T(bits) })
	return v
}

// NewFloat declares a float that is stored, as float64 bits, as the counter with the given number.
func NewFloat[T float32 | float64](s *Set, counter int, initial T) *Value[T] {
	v := NewValue(s, initial)
	s.Counter(counter, func() uint64 { return math.Float64bits(float64(v.now)) }, func(bits uint64) { v.now = T(math.Float64frombits(bits)) })
	return v
}

// Get returns the value as the transaction has left it.
func (v *Value[T]) Get() T { return v.now }

// Committed returns the value from before the transaction.
func (v *Value[T]) Committed() T {
	if v.dirty {
		return v.was
	}
	return v.now
}

// Set changes the value.
func (v *Value[T]) Set(value T) {
	if !v.dirty {
		v.was, v.dirty = v.now, v.set.track(v)
	}
	v.now = value
}

func (v *Value[T]) undo()   { v.now = v.was }
func (v *Value[T]) forget() { v.was, v.dirty = *new(T), false }

// Saved holds the old values of state that its owner keeps, in a form of its own. It is not stored.
type Saved[T any] struct {
	set     *Set
	old     []T
	restore func(T)
	ended   func()
}

// NewSaved declares such state. An undo calls restore with each old value, newest first.
// A transaction that has saved any calls ended after its commit or undo.
func NewSaved[T any](s *Set, restore func(T), ended func()) *Saved[T] {
	return &Saved[T]{set: s, restore: restore, ended: ended}
}

// Add saves values that are about to change, or have just done so, oldest first.
func (s *Saved[T]) Add(old ...T) {
	if len(old) > 0 && (len(s.old) > 0 || s.set.track(s)) {
		s.old = append(s.old, old...)
	}
}

// Len returns how many values the transaction has saved.
func (s *Saved[T]) Len() int { return len(s.old) }

func (s *Saved[T]) undo() {
	for _, old := range slices.Backward(s.old) {
		s.restore(old)
	}
}

func (s *Saved[T]) forget() {
	s.old = emptied(s.old)
	s.ended()
}
