package storage

import (
	"fmt"
	"log/slog"
	"math"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/fault"
)

// sideRing describes a ring that holds some of the rows' values beside the rows' own ring. It may fill first,
// and the oldest rows are then evicted early.
type sideRing struct {
	name     string // as messages give it
	suffix   string // of its stored columns
	capacity int
	// usable returns how much of a ring of some capacity is sure to hold the values of rows that are still there.
	usable func(capacity int) int
	// growth returns how much more of the ring one more row takes, or more.
	growth func() float64
}

// overflow counts the rows that a side ring has evicted early, and works out the capacity that would have kept them.
type overflow struct {
	sideRing
	index  *rows.Ring
	record *state.Cell[evictions]

	log     *slog.Logger
	warning *state.Saved[struct{}] // has a value while a transaction holds the first eviction since start-up
	warned  bool
}

// evictions is what an overflow stores.
type evictions struct {
	rows  int64   // ever evicted
	below rows.ID // the id after that of the latest, or 0 if the table has been empty since
	span  int64   // how many of the table's slots were in use just before that
}

func newOverflow(s *state.Set, index *rows.Ring, ring sideRing, log *slog.Logger) *overflow {
	o := &overflow{sideRing: ring, index: index, record: state.NewCell[evictions](s, "_evicted_early"+ring.suffix), log: log}
	o.warning = state.NewSaved(s, func(struct{}) { o.warned = false }, o.warn)
	return o
}

// count notes that the table is about to evict the rows that it holds from one id up to, but not including, another.
func (o *overflow) count(from, below rows.ID) {
	oldest, next := o.index.Bounds()
	held := int64(0)
	for id := max(from, oldest); id < below; id++ {
		if o.index.Has(o.index.Slot(id)) {
			held++
		}
	}
	if held == 0 {
		return
	}
	o.record.Set(evictions{min(o.record.Get().rows+held, rows.MostCounted), below, int64(next - oldest)})
	if !o.warned {
		o.warned = true
		o.warning.Add(struct{}{})
	}
}

// warn follows the commit or the undo of the first eviction. An undo has reset warned.
func (o *overflow) warn() {
	if o.warned {
		o.log.Warn("a ring is full before its table is, so the oldest rows are evicted early; raise the ring's capacity",
			"ring", o.name, "capacity", o.capacity, "capacity_needed", o.enough(), "rows_that_fit", o.record.Get().span)
	}
}

// tableCapacity returns how many rows the table is meant to hold.
func (o *overflow) tableCapacity() int {
	oldest, next := o.index.Bounds()
	return o.index.Free() + int(next-oldest)
}

// enough returns a capacity with which the table would fill, if later rows take as much room as those before the
// latest eviction did, or a tenth more.
func (o *overflow) enough() int {
	capacityNow, fit := float64(o.capacity), float64(o.record.Get().span)
	perRow := min(capacityNow/fit, o.growth())
	used := int(min(math.Ceil(capacityNow+perRow*(float64(o.tableCapacity())-fit)), math.MaxInt32))
	capacity := used + used/10
	for o.usable(capacity) < used {
		capacity += used - o.usable(capacity)
	}
	return min(capacity, math.MaxInt32)
}

// costsRows reports whether the table would still hold a row that this ring has evicted.
func (o *overflow) costsRows() bool {
	_, next := o.index.Bounds()
	below := o.record.Get().below
	return below > 0 && below > next-rows.ID(o.tableCapacity())
}

// rebuild follows a replay or a clear. What an empty table lacks is not the ring's doing.
func (o *overflow) rebuild() error {
	if record := o.record.Get(); o.index.Len() == 0 && record.below != 0 {
		record.below = 0
		o.record.Set(record)
	}
	return o.check()
}

func (o *overflow) check() error {
	oldest, _ := o.index.Bounds()
	if r := o.record.Get(); r.rows < 0 || r.rows > rows.MostCounted || r.below < 0 || r.below > oldest || r.below > 0 && r.span < 1 {
		return fault.Malformed.Errorf("the ring of %s has evicted %d rows below id %d, with %d held, and the oldest id is %d",
			o.name, r.rows, r.below, r.span, oldest)
	}
	return nil
}

// HasSideRings reports whether rows can be evicted early.
func (st *Storage) HasSideRings() bool { return len(st.overflows) > 0 }

// EvictedEarly returns how many rows have gone because a side ring was full.
func (st *Storage) EvictedEarly() (total int64) {
	for _, o := range st.overflows {
		total += min(o.record.Get().rows, rows.MostCounted-total)
	}
	return total
}

// KeepEvictedEarly adds the counts of another table's rings to those of the rings with the same names.
func (st *Storage) KeepEvictedEarly(from *Storage) {
	for _, o := range st.overflows {
		for _, old := range from.overflows {
			if record := o.record.Get(); old.name == o.name && old.record.Get().rows > 0 {
				record.rows += min(old.record.Get().rows, rows.MostCounted-record.rows)
				o.record.Set(record)
			}
		}
	}
}

// Shortage returns a clause, after a semicolon, for each side ring but for which the table would hold more rows.
func (st *Storage) Shortage() (clauses string) {
	for _, o := range st.overflows {
		if o.costsRows() {
			clauses += fmt.Sprintf("; the ring of %s is full, and has evicted %d rows early: raise its capacity from %d to %d",
				o.name, o.record.Get().rows, o.capacity, o.enough())
		}
	}
	return clauses
}
