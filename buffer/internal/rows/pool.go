package rows

import (
	"math/rand/v2"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
)

// Pool is the Index in which any row may lie in any slot, and an [Eviction] chooses the row that makes way.
//
// A new row takes the lowest empty slot, and random choices follow from a stored key and the new row's id.
// So a pool that is restored or copied goes on as the original would.
type Pool struct {
	// Domain is the rows' slots, over which parts declare their arrays.
	Domain *state.Domain

	capacity    int
	start, next *state.Value[ID] // start is the first id since the last clear
	holders     *state.Array[ID] // each slot's id plus 1. A slot is empty unless that is above start
	key         *state.Array[random.Key]

	// These are not stored.
	filled *bitmap           // its members are the empty slots
	extent *state.Value[int] // every slot from this one on has been empty since the last clear or start-up
	order  *order
	watchers
}

// NewKey gives a pool the key of its random choices. Tests replace it.
var NewKey = func() random.Key { return random.New(rand.Uint64()) }

// NewPool declares an empty pool.
func NewPool(s *state.Set, capacity int) *Pool {
	p := &Pool{
		capacity: capacity, start: state.NewCount[ID](s, effect.OldestID), next: state.NewCount[ID](s, effect.NextID),
		filled: newBitmap(s, "", capacity, false), extent: state.NewValue(s, 0),
	}
	p.Domain = state.NewDomain(s, capacity, func() (first, count int) { return 0, p.extent.Get() })
	p.holders, p.order = state.NewArray[ID](p.Domain, "_holder"), newOrder(s, p.Domain, capacity)
	p.key = state.NewArray[random.Key](state.NewDomain(s, 1, func() (first, count int) { return 0, 1 }), "_evict_key")
	return p
}

// UndoBytes is about how much the Go heap grows for each row that a transaction adds, beyond the Domain's share.
func (p *Pool) UndoBytes() int { return p.order.undoBytes() }

// Len implements Set.
func (p *Pool) Len() int { return p.filled.ones.Get() }

// Committed implements Index.
func (p *Pool) Committed() int { return p.filled.ones.Committed() }

// Free implements Index.
func (p *Pool) Free() int { return p.capacity - p.Len() }

// Holes implements Index. A removed row's room is free at once.
func (*Pool) Holes() int { return 0 }

// Has implements Set.
func (p *Pool) Has(slot Slot) bool { return p.filled.has(slot) }

// Bounds implements Index.
func (p *Pool) Bounds() (oldest, next ID) {
	if p.Len() == 0 {
		return p.next.Get(), p.next.Get()
	}
	return p.order.oldest(), p.next.Get()
}

// ID implements Index.
func (p *Pool) ID(slot Slot) ID { return p.holders.At(slot) - 1 }

// At implements Index.
func (p *Pool) At(rank int) ID {
	var slot [1]Slot
	p.Select(rank, slot[:])
	return p.ID(slot[0])
}

// Before implements Set.
func (p *Pool) Before(id ID) int { return p.order.before(id) }

// Select implements Set.
func (p *Pool) Select(first int, ranks []Slot) { p.order.find(first, ranks) }

// Slots implements Index.
func (p *Pool) Slots(ids []ID, into []Slot) { p.order.lookUp(ids, into) }

// IDs implements Index.
func (p *Pool) IDs(slots []Slot, into []ID) {
	Get(p.holders, slots, into)
	for i := range into {
		into[i]--
	}
}

// Place implements Index. It gives the empty slots, and None for the rows beyond them.
func (p *Pool) Place(into []Slot) {
	empty := into[:min(len(into), p.Free())]
	if Fill(into[len(empty):], None); p.Len() == p.extent.Get() {
		p.Domain.Range(p.Len(), empty)
		return
	}
	p.Domain.Range(0, empty)
	p.filled.find(0, 0, empty)
}

// Insert implements Index.
func (p *Pool) Insert(placed []Slot) {
	if p.key.At(0) == 0 {
		p.key.Set(0, NewKey())
	}
	next, extent := p.next.Get(), p.extent.Get()
	for _, slot := range placed {
		p.holders.Set(slot, next+1)
		p.order.add(next, slot)
		next, extent = next+1, max(extent, int(slot)+1)
	}
	p.next.Set(next)
	p.extent.Set(extent)
	p.filled.put(true, placed...)
	p.invalidate(placed)
}

// SkipTo makes a later id the next. The rows that have the ids before it are not kept.
func (p *Pool) SkipTo(next ID) { p.next.Set(next) }

// Unlist takes rows out of the order of ids, and leaves them in their slots.
//
// A pool that was given rows out of order is mended by unlisting all its rows, and then relisting them by rising id.
// Until then it cannot look up an id.
func (p *Pool) Unlist(slots []Slot) {
	for _, slot := range slots {
		p.order.delete(slot)
	}
}

// Relist puts unlisted rows at the end of the order of ids.
func (p *Pool) Relist(slots []Slot) {
	for _, slot := range slots {
		p.order.add(p.ID(slot), slot)
	}
}

// Delete implements Index. The rows may come in any order.
func (p *Pool) Delete(slots []Slot, why Reason) {
	if p.Unlist(slots); why == Overwritten { // Insert does the rest
		return
	}
	for _, slot := range slots {
		p.holders.Set(slot, 0)
	}
	p.filled.put(false, slots...)
	p.invalidate(slots)
}

// Clear implements Index. Ids go on.
func (p *Pool) Clear() {
	p.start.Set(p.next.Get())
	p.extent.Set(0)
	p.filled.clear()
	p.order.clear()
}

// Continue readies an empty pool for the rows of another index. It takes over a pool's key, and its count of the rows
// since the last clear. For a ring, that count starts at its oldest row.
func (p *Pool) Continue(from Index) {
	start, _ := from.Bounds()
	if other, ok := from.(*Pool); ok {
		start = other.start.Get()
		p.key.Set(0, other.key.At(0))
	}
	p.start.Set(start)
	p.next.Set(max(start, p.next.Get()))
}

// below returns a number that is even over 0 to n-1, and follows from the key and the next id.
func (p *Pool) below(n ID) ID { return ID(p.key.At(0).Below64(int(p.next.Get()), uint64(n))) }

// isStored reports whether the stored state has a row in a slot.
func (p *Pool) isStored(slot Slot) bool { return p.holders.At(slot) > p.start.Get() }

// Rebuild implements Keeper.
func (p *Pool) Rebuild() error {
	start, next := p.start.Get(), p.next.Get()
	if start > next {
		return fault.Malformed.Errorf("the table was cleared at the id %d, and its next id is %d", start, next)
	}
	p.filled.clear()
	p.extent.Set(0)
	for slot := range Slot(p.capacity) {
		if p.holders.At(slot) > next {
			return fault.Malformed.Errorf("slot %d has the row %d, and the next id is %d", slot, p.ID(slot), next)
		}
		if p.isStored(slot) {
			p.filled.put(true, slot)
			p.extent.Set(int(slot) + 1)
		}
	}
	return p.order.rebuild(func(yield func(ID, Slot) bool) {
		for slot := range Slot(p.extent.Get()) {
			if p.Has(slot) && !yield(p.ID(slot), slot) {
				return
			}
		}
	})
}

// Check implements Keeper.
func (p *Pool) Check() error {
	for slot := range Slot(p.capacity) {
		if p.Has(slot) != p.isStored(slot) || p.Has(slot) && (int(slot) >= p.extent.Get() || p.ID(slot) >= p.next.Get()) {
			return fault.Malformed.Errorf("slot %d has the row %d, in a pool of the ids from %d to %d in %d slots",
				slot, p.ID(slot), p.start.Get(), p.next.Get(), p.extent.Get())
		}
	}
	if err := p.filled.check(); err != nil {
		return err
	}
	return p.order.check(p)
}
