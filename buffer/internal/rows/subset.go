package rows

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/state"
)

// Subset is the Set of those rows of a ring that a part has chosen, such as the starts of windows.
// It is not stored. The part drops a row from it before the ring does.
type Subset struct {
	ring *Ring
	bits *bitmap
	watchers
}

// NewSubset declares an empty subset.
func NewSubset(s *state.Set, ring *Ring) *Subset {
	return &Subset{ring: ring, bits: newBitmap(s, "", ring.capacity, true)}
}

// Put makes some rows members or not. Before and Select see that after the state's next Refresh.
func (s *Subset) Put(member bool, slots ...Slot) {
	if s.bits.put(member, slots...) {
		s.invalidate(slots)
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
func (s *Subset) Select(first int, ranks []Slot) { s.bits.find(Slot(s.ring.first.Get()), first, ranks) }

// Check compares the subset with its invariants.
func (s *Subset) Check() error {
	if err := s.bits.check(); err != nil {
		return err
	}
	for slots := range Chunks(s) {
		for _, slot := range slots {
			if !s.Has(slot) || !s.ring.Has(slot) {
				return fmt.Errorf("slot %d is selected from a subset, but is not in it or holds no row", slot)
			}
		}
	}
	return nil
}
