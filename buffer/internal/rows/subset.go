package rows

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/state"
)

// Subset is the Set of those rows of an index that a part has chosen, such as the starts of windows.
// It is not stored. The part drops a row from it before the index does.
//
// A pool's subset ranks its members by slot and not by id, and so has no Before.
type Subset struct {
	// Changed, unless nil, is told of the slots that a Put may have changed.
	Changed func(Slot)

	index Index
	ring  *Ring // nil for a pool
	bits  *bitmap
	watchers
}

// NewSubset declares an empty subset.
func NewSubset(s *state.Set, index Index, slots *state.Domain) *Subset {
	ring, _ := index.(*Ring)
	return &Subset{index: index, ring: ring, bits: newBitmap(s, "", slots.Len(), true)}
}

// Put makes some rows members or not. Before and Select see that after the state's next Refresh.
func (s *Subset) Put(member bool, slots ...Slot) {
	if !s.bits.put(member, slots...) {
		return
	}
	if s.invalidate(slots); s.Changed != nil {
		for _, slot := range slots { // one by one, so that no caller's list has to lie on the heap
			s.Changed(slot)
		}
	}
}

// Clear drops every member. The state's Rebuild must follow.
func (s *Subset) Clear() { s.bits.clear() }

// Len implements Set.
func (s *Subset) Len() int { return s.bits.ones.Get() }

// Has implements Set.
func (s *Subset) Has(slot Slot) bool { return s.bits.has(slot) }

// Before implements Set.
func (s *Subset) Before(id ID) int {
	oldest, next := s.ring.Bounds()
	if id >= next || s.Len() == 0 {
		return s.Len()
	}
	return s.bits.between(s.ring.Slot(oldest), s.ring.Slot(max(id, oldest)))
}

// Select implements Set.
func (s *Subset) Select(first int, ranks []Slot) {
	from := 0
	if s.ring != nil {
		from = s.ring.first.Get()
	}
	s.bits.find(Slot(from), first, ranks)
}

// Check compares the subset with its invariants.
func (s *Subset) Check() error {
	if err := s.bits.check(); err != nil {
		return err
	}
	for slots := range Chunks(s) {
		for _, slot := range slots {
			if !s.Has(slot) || !s.index.Has(slot) {
				return fmt.Errorf("slot %d is selected from a subset, but is not in it or holds no row", slot)
			}
		}
	}
	return nil
}
