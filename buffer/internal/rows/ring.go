package rows

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/effect"
)

// Ring is the Index in which a row's slot is its id modulo the capacity, and the oldest row makes way.
type Ring struct {
	// Domain is the rows' slots, over which parts declare their arrays.
	Domain *state.Domain

	capacity     int
	oldest, next *state.Value[ID]
	first        *state.Value[int] // the slot of oldest, which saves a division for each id
	few          [256]Slot         // the result of Older
	watchers
}

// NewRing declares an empty ring.
func NewRing(s *state.Set, capacity int) *Ring {
	r := &Ring{
		capacity: capacity, first: state.NewValue(s, 0),
		oldest: state.NewCount[ID](s, effect.OldestID), next: state.NewCount[ID](s, effect.NextID),
	}
	r.Domain = state.NewDomain(s, capacity, func() (first, count int) { return int(r.oldest.Get() % ID(capacity)), r.span() })
	return r
}

// span returns the number of ids from the oldest to the next.
func (r *Ring) span() int { return int(r.next.Get() - r.oldest.Get()) }

// wrap takes a number below twice the capacity modulo the capacity. It compiles to no branch.
func wrap(n, capacity int) Slot { return Slot(min(uint(n), uint(n-capacity))) }

// Offset returns how many slots lie between the oldest row's and this one. Of two rows, the older has the lower offset.
func (r *Ring) Offset(slot Slot) int {
	return int(wrap(int(slot)-r.first.Get()+r.capacity, r.capacity))
}

// ID implements Index.
func (r *Ring) ID(slot Slot) ID { return r.oldest.Get() + ID(r.Offset(slot)) }

// Slot returns the slot of an id within Bounds.
func (r *Ring) Slot(id ID) Slot { return wrap(r.first.Get()+int(id-r.oldest.Get()), r.capacity) }

// Bounds implements Index.
func (r *Ring) Bounds() (oldest, next ID) { return r.oldest.Get(), r.next.Get() }

// Len implements Set.
func (r *Ring) Len() int { return r.span() }

// Committed implements Index.
func (r *Ring) Committed() int { return int(r.next.Committed() - r.oldest.Committed()) }

// At implements Index.
func (r *Ring) At(rank int) ID { return r.oldest.Get() + ID(rank) }

// Free implements Index.
func (r *Ring) Free() int { return r.capacity - r.span() }

// Has implements Set.
func (r *Ring) Has(slot Slot) bool { return r.Offset(slot) < r.span() }

// Before implements Set.
func (r *Ring) Before(id ID) int {
	return int(min(max(id, r.oldest.Get()), r.next.Get()) - r.oldest.Get())
}

// Select implements Set.
func (r *Ring) Select(first int, ranks []Slot) {
	first, capacity := first+r.first.Get(), r.capacity
	for i, rank := range ranks {
		ranks[i] = wrap(first+int(rank), capacity)
	}
}

// Slots implements Index.
func (r *Ring) Slots(ids []ID, into []Slot) {
	oldest, first, span, capacity := r.oldest.Get(), r.first.Get(), r.span(), r.capacity
	for i, id := range ids {
		if into[i] = None; uint64(id-oldest) < uint64(span) {
			into[i] = wrap(first+int(id-oldest), capacity)
		}
	}
}

// IDs implements Index.
func (r *Ring) IDs(slots []Slot, into []ID) {
	oldest, shift, capacity := r.oldest.Get(), r.capacity-r.first.Get(), r.capacity
	for i := range into {
		if into[i] = -1; slots[i] != None {
			into[i] = oldest + ID(wrap(int(slots[i])+shift, capacity))
		}
	}
}

// Place implements Index.
func (r *Ring) Place(into []Slot) { r.Domain.Range(int(r.Slot(r.next.Get())), into) }

// Taken implements Index.
func (r *Ring) Taken(placed []Slot) []Slot { return placed[min(r.Free(), len(placed)):] }

// Older implements Index.
func (r *Ring) Older(id ID) []Slot { return Range(r, 0, r.few[:min(len(r.few), r.Before(id))]) }

// Insert implements Index.
func (r *Ring) Insert(placed []Slot) {
	r.next.Set(r.next.Get() + ID(len(placed)))
	r.invalidate(placed)
}

// Delete implements Index.
func (r *Ring) Delete(slots []Slot, why Reason) {
	if why != Overwritten { // or else Insert will
		r.invalidate(slots)
	}
	r.advance(r.ID(slots[len(slots)-1]) + 1)
}

// Clear implements Index. Ids go on.
func (r *Ring) Clear() { r.advance(r.next.Get()) }

// advance makes an id the oldest.
func (r *Ring) advance(oldest ID) {
	r.first.Set(int(r.Slot(oldest)))
	r.oldest.Set(oldest)
}

// Rebuild implements Keeper.
func (r *Ring) Rebuild() error {
	r.first.Set(int(r.oldest.Get() % ID(r.capacity)))
	return nil
}

// Check implements Keeper.
func (r *Ring) Check() error {
	if r.span() < 0 || r.Free() < 0 || ID(r.first.Get()) != r.oldest.Get()%ID(r.capacity) {
		return fmt.Errorf("the ring has the ids from %d to %d, the first in slot %d", r.oldest.Get(), r.next.Get(), r.first.Get())
	}
	return nil
}

// watchers implements Set's Watch.
type watchers []*state.Derived

// Watch implements Set.
func (w *watchers) Watch(d *state.Derived) { *w = append(*w, d) }

func (w watchers) invalidate(slots []Slot) {
	for _, d := range w {
		d.Invalidate(slots...)
	}
}
