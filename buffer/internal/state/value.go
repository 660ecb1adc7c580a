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

// Map is a map on the Go heap. It is not stored.
type Map[K comparable, V any] struct {
	set     *Set
	entries map[K]V
	old     []oldEntry[K, V]
}

// oldEntry remembers the map too, since Clear replaces it.
type oldEntry[K comparable, V any] struct {
	entries map[K]V
	key     K
	value   V
	existed bool
}

// NewMap declares an empty map.
func NewMap[K comparable, V any](s *Set) *Map[K, V] { return &Map[K, V]{set: s, entries: map[K]V{}} }

// Entries returns the map for reading.
func (m *Map[K, V]) Entries() map[K]V { return m.entries }

// Put sets a key's value.
func (m *Map[K, V]) Put(key K, value V) {
	m.save(key)
	m.entries[key] = value
}

// Replace is Put for a caller that has just read the key's value, and saves a lookup.
func (m *Map[K, V]) Replace(key K, was, value V) {
	if len(m.old) > 0 || m.set.track(m) {
		m.old = append(m.old, oldEntry[K, V]{m.entries, key, was, true})
	}
	m.entries[key] = value
}

// Delete removes a key.
func (m *Map[K, V]) Delete(key K) {
	m.save(key)
	delete(m.entries, key)
}

// Clear removes all keys.
func (m *Map[K, V]) Clear() {
	m.save(*new(K))
	m.entries = map[K]V{}
}

func (m *Map[K, V]) save(key K) {
	if len(m.old) > 0 || m.set.track(m) {
		value, existed := m.entries[key]
		m.old = append(m.old, oldEntry[K, V]{m.entries, key, value, existed})
	}
}

func (m *Map[K, V]) undo() {
	for _, old := range slices.Backward(m.old) {
		if m.entries = old.entries; old.existed {
			m.entries[old.key] = old.value
		} else {
			delete(m.entries, old.key)
		}
	}
}

func (m *Map[K, V]) forget() {
	clear(m.old)
	m.old = emptied(m.old)
}
