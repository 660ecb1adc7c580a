package rows

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Ring is the Index in which a row's slot is its id modulo the capacity, and the oldest row makes way.
//
// A removed row leaves a hole, whose room comes back when the ring passes over it. The oldest id is never a hole,
// and neither is any slot outside the span of ids. While there are no holes, ranks are plain arithmetic.
type Ring struct {
	// Domain is the rows' slots, over which parts declare their arrays.
	Domain *state.Domain

	capacity     int
	oldest, next *state.Value[ID]
	first        *state.Value[int] // the slot of oldest, which saves a division for each id
	holes        *bitmap           // its members are the slots that are no holes
	found        []Slot            // the memory of Taken's and Older's results
	watchers
}

// NewRing declares an empty ring.
func NewRing(s *state.Set, capacity int) *Ring {
	r := &Ring{
		capacity: capacity, first: state.NewValue(s, 0), holes: newBitmap(s, "_removed", capacity, false),
		oldest: state.NewCount[ID](s, effect.OldestID), next: state.NewCount[ID](s, effect.NextID),
	}
	r.Domain = state.NewDomain(s, capacity, func() (first, count int) { return int(r.oldest.Get() % ID(capacity)), r.span() })
	return r
}

// span returns the number of ids from the oldest to the next.
func (r *Ring) span() int { return int(r.next.Get() - r.oldest.Get()) }

// Holes implements Index.
func (r *Ring) Holes() int { return r.holes.ones.Get() }

func (r *Ring) hasHoles() bool { return r.Holes() > 0 }

// wrap takes a number below twice the capacity modulo the capacity. It compiles to no branch.
func wrap(n, capacity int) Slot { return Slot(min(uint(n), uint(n-capacity))) }

// Offset returns how many slots lie between the oldest row's and this one. Of two rows, the older has the lower offset.
func (r *Ring) Offset(slot Slot) int {
	return int(wrap(int(slot)-r.first.Get()+r.capacity, r.capacity))
}

// IsOlder reports whether one slot has a lower offset than another.
func (r *Ring) IsOlder(a, b Slot) bool {
	first := Slot(r.first.Get())
	return uint32(a-first) < uint32(b-first) // the slots below first wrap round, and keep their order
}

// ID implements Index.
func (r *Ring) ID(slot Slot) ID { return r.oldest.Get() + ID(r.Offset(slot)) }

// Slot returns the slot of an id within Bounds.
func (r *Ring) Slot(id ID) Slot { return wrap(r.first.Get()+int(id-r.oldest.Get()), r.capacity) }

// Bounds implements Index.
func (r *Ring) Bounds() (oldest, next ID) { return r.oldest.Get(), r.next.Get() }

// Len implements Set.
func (r *Ring) Len() int { return r.span() - r.Holes() }

// Committed implements Index.
func (r *Ring) Committed() int {
	return int(r.next.Committed()-r.oldest.Committed()) - r.holes.ones.Committed()
}

// CommittedNext returns the next id from before the transaction.
func (r *Ring) CommittedNext() ID { return r.next.Committed() }

// At implements Index.
func (r *Ring) At(rank int) ID {
	var slot [1]Slot
	r.Select(rank, slot[:])
	return r.ID(slot[0])
}

// Free implements Index.
func (r *Ring) Free() int { return r.capacity - r.span() }

// Has implements Set.
func (r *Ring) Has(slot Slot) bool { return r.Offset(slot) < r.span() && !r.holes.has(slot) }

// Before implements Set.
func (r *Ring) Before(id ID) int {
	switch oldest, next := r.Bounds(); {
	case id >= next:
		return r.Len()
	case id > oldest && r.hasHoles():
		return r.holes.between(r.Slot(oldest), r.Slot(id))
	default:
		return int(max(id, oldest) - oldest)
	}
}

// Select implements Set.
func (r *Ring) Select(first int, ranks []Slot) {
	if r.hasHoles() {
		r.holes.find(Slot(r.first.Get()), first, ranks)
		return
	}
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
	if r.hasHoles() {
		for i, slot := range into[:len(ids)] {
			if slot != None && r.holes.has(slot) {
				into[i] = None
			}
		}
	}
}

// IDs implements Index.
func (r *Ring) IDs(slots []Slot, into []ID) {
	oldest, shift, capacity := r.oldest.Get(), r.capacity-r.first.Get(), r.capacity
	for i, slot := range slots[:len(into)] {
		into[i] = (oldest + ID(wrap(int(slot)+shift, capacity))) | ID(slot>>31) // None has its sign bit set, and gives -1
	}
}

// Place implements Index. A slot repeats only after the capacity.
func (r *Ring) Place(into []Slot) { r.Domain.Range(int(r.Slot(r.next.Get())), into) }

// Taken is given the first of the placed slots, at most the capacity, and returns those that still hold a row.
// The result is valid until the next call of Taken or Older.
func (r *Ring) Taken(placed []Slot) []Slot {
	taken := placed[min(r.Free(), len(placed)):]
	if r.hasHoles() {
		r.found = slices.DeleteFunc(append(r.found[:0], taken...), r.holes.has)
		return r.found
	}
	return taken
}

// Older returns the first few rows that have a lower id, in the memory that Taken uses.
// It comes between changes, when ranks are out of date, and so does without them.
func (r *Ring) Older(end ID) []Slot {
	r.found = r.found[:0]
	for id, next := r.Bounds(); id < min(end, next) && len(r.found) < 256; id++ {
		if slot := r.Slot(id); !r.holes.has(slot) {
			r.found = append(r.found, slot)
		}
	}
	return r.found
}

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
	if why != Removed {
		r.advance(r.ID(slots[len(slots)-1]) + 1)
		return
	}
	r.holes.put(true, slots...)
	r.advance(r.oldest.Get())
}

// Clear implements Index. Ids go on.
func (r *Ring) Clear() {
	r.holes.clear()
	r.advance(r.next.Get())
}

// advance makes the first id from one on that is no hole the oldest, and forgets the holes that it passes.
func (r *Ring) advance(oldest ID) {
	for id := r.oldest.Get(); r.hasHoles() && id <= oldest; id++ {
		if r.holes.put(false, r.Slot(id)) && id == oldest {
			oldest++
		}
	}
	r.first.Set(int(r.Slot(oldest)))
	r.oldest.Set(oldest)
}

// Rebuild implements Keeper.
func (r *Ring) Rebuild() error {
	r.first.Set(int(r.oldest.Get() % ID(r.capacity)))
	r.holes.ones.Set(r.holes.countOnes())
	r.holes.recountAll() // now, since the parts that are rebuilt next go through the rows by rank
	return r.Check()
}

// Check implements Keeper.
func (r *Ring) Check() error {
	oldest, next := r.Bounds()
	strays := r.Holes()
	for id := oldest + 1; id < next && strays > 0; id++ {
		if r.holes.has(r.Slot(id)) {
			strays--
		}
	}
	if r.span() < 0 || r.Free() < 0 || ID(r.first.Get()) != oldest%ID(r.capacity) || strays > 0 {
		return fault.Malformed.Errorf("the ring has the ids from %d to %d, the first in slot %d, and %d removed rows outside those",
			oldest, next, r.first.Get(), strays)
	}
	return r.holes.check()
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
