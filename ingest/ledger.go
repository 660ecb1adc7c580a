package ingest

import (
	"iter"

	"github.com/replayring/replayring/internal/effect"
)

// ledger is a map that changes within a run of the engine, and is stored as that run's marks.
// A value must not be changed in place, or an undo would miss it.
type ledger[K comparable, V storable] struct {
	values  map[K]V
	before  map[K]former[V] // of the keys that the run has changed
	markKey func(K) string
}

// storable gives a mark's value, which is never empty.
type storable interface{ encode() []byte }

type former[V any] struct {
	value   V
	existed bool
}

// pending is a ledger, whatever its types.
type pending interface {
	appendMarks([]effect.Mark) []effect.Mark
	commit()
	undo()
}

func newLedger[K comparable, V storable](markKey func(K) string) *ledger[K, V] {
	return &ledger[K, V]{values: map[K]V{}, before: map[K]former[V]{}, markKey: markKey}
}

func (l *ledger[K, V]) save(key K) {
	if _, saved := l.before[key]; !saved {
		value, existed := l.values[key]
		l.before[key] = former[V]{value, existed}
	}
}

func (l *ledger[K, V]) put(key K, value V) {
	l.save(key)
	l.values[key] = value
}

func (l *ledger[K, V]) delete(key K) {
	l.save(key)
	delete(l.values, key)
}

func (l *ledger[K, V]) clear() {
	for key := range l.values {
		l.delete(key)
	}
}

// committed returns a value as it was before the run.
func (l *ledger[K, V]) committed(key K) V {
	if old, changed := l.before[key]; changed {
		return old.value
	}
	return l.values[key]
}

// allCommitted yields the items as they were before the run.
func (l *ledger[K, V]) allCommitted() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		for key, value := range l.values {
			if _, changed := l.before[key]; !changed && !yield(key, value) {
				return
			}
		}
		for key, old := range l.before {
			if old.existed && !yield(key, old.value) {
				return
			}
		}
	}
}

func (l *ledger[K, V]) appendMarks(marks []effect.Mark) []effect.Mark {
	for key, old := range l.before {
		if value, exists := l.values[key]; exists {
			marks = append(marks, effect.Mark{Key: l.markKey(key), Value: value.encode()})
		} else if old.existed {
			marks = append(marks, effect.Mark{Key: l.markKey(key)})
		}
	}
	return marks
}

func (l *ledger[K, V]) commit() {
	if len(l.before) > 0 {
		l.before = map[K]former[V]{} // clearing would cost as much as the largest run ever did
	}
}

func (l *ledger[K, V]) undo() {
	for key, old := range l.before {
		if old.existed {
			l.values[key] = old.value
		} else {
			delete(l.values, key)
		}
	}
	l.commit()
}
