package sampler

import (
	"math"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// Priorities is the part that keeps each row's _priority. It is rows.Settable.
type Priorities struct {
	index    rows.Index
	values   *state.Array[float32]
	largest  *state.Value[float32] // ever set, which a row gets if it comes with none
	watchers []*state.Derived      // are told of updates
}

// NewPriorities declares the priorities of a table's rows.
func NewPriorities(s *state.Set, slots *state.Domain, index rows.Index) *Priorities {
	return &Priorities{index: index, values: state.NewArray[float32](slots, "_priority"), largest: state.NewFloat[float32](s, effect.LargestPriority, 1)}
}

// BySlot implements rows.Priorities.
func (p *Priorities) BySlot() []float32 { return p.values.Values() }

// Watch implements rows.Priorities.
func (p *Priorities) Watch(d *state.Derived) { p.watchers = append(p.watchers, d) }

// Largest returns the largest priority ever set.
func (p *Priorities) Largest() float32 { return p.largest.Get() }

// Raise counts a priority as set.
func (p *Priorities) Raise(priority float32) { p.largest.Set(max(p.largest.Get(), priority)) }

// ValidPriority reports whether a priority is finite and not negative.
func ValidPriority(p float32) bool { return p >= 0 && p <= math.MaxFloat32 }

// Validate implements rows.Settable.
func (*Priorities) Validate(values []byte) error {
	for i, p := range elem.View[float32](values) {
		if !ValidPriority(p) {
			return fault.Invalid.Errorf(`"_priority" of row %d is %v, want a finite number that is not negative`, i, p)
		}
	}
	return nil
}

// Get implements rows.Values.
func (p *Priorities) Get(slots []rows.Slot, into []byte) {
	rows.Get(p.values, slots, elem.View[float32](into))
}

// Put implements rows.Settable.
func (p *Priorities) Put(slots []rows.Slot, values []byte) {
	given, largest := elem.View[float32](values), p.largest.Get()
	// Take a stretch of held rows at a time, short enough that saving its old values leaves it in the cache.
	for from := 0; from < len(slots); {
		held := slots[from:min(len(slots), from+block)]
		if end := slices.Index(held, rows.None); end >= 0 {
			held = held[:end]
		}
		p.values.Put(held, given[from:][:len(held)])
		for _, d := range p.watchers {
			d.Invalidate(held...)
		}
		from += max(1, len(held))
	}
	for i, slot := range slots { // afterwards: where a slot repeats, only its last value counts
		if given[i] > largest && slot != rows.None {
			largest = max(largest, p.values.At(slot))
		}
	}
	p.largest.Set(largest)
}

// Added implements rows.Part.
func (p *Priorities) Added(in column.Batch, from int, slots []rows.Slot) {
	given, kept, largest := elem.View[float32](in[column.Priority].Host), p.values.Edit(slots), p.largest.Get()
	for i, slot := range slots {
		if kept[slot] = largest; given != nil {
			kept[slot], largest = given[from+i], max(largest, given[from+i])
		}
	}
	p.largest.Set(largest)
}

// Removed implements rows.Part. A slot's priority means nothing once its row has gone.
func (*Priorities) Removed([]rows.Slot, rows.Reason) {}

// Rebuild implements rows.Keeper.
func (p *Priorities) Rebuild() error { return p.Check() }

// Check implements rows.Keeper.
func (p *Priorities) Check() error {
	for slots := range rows.Chunks(p.index) {
		for _, slot := range slots {
			if !ValidPriority(p.values.At(slot)) {
				return fault.Malformed.Errorf("row %d has the priority %v", p.index.ID(slot), p.values.At(slot))
			}
		}
	}
	return nil
}
