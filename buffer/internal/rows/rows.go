// Package rows says which rows a table holds and where they lie, and has the contracts that a table's parts keep.
package rows

import (
	"sort"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/state"
)

// ID is a row's append number. It is never reused.
type ID int64

// Slot is a row's place in the table's memory, which a later row reuses. Devices take slots as they are.
type Slot = int32

// None is the slot of a row that is not there.
const None Slot = -1

// MostCounted is more than any real count reaches, and far from overflow.
const MostCounted = 1 << 62

// Set is some of the rows that a table holds, ranked from 0 in the order of their ids.
type Set interface {
	Len() int
	Has(Slot) bool
	// Before returns how many members have a lower id.
	Before(ID) int
	// Select replaces each rank with the slot of the member whose rank is first plus that.
	Select(first int, ranks []Slot)
	// Watch makes the set invalidate in d each slot that joins it, leaves it or gets another row.
	Watch(d *state.Derived)
}

// Index is the set of all the rows that a table holds. It alone knows where an id lies, and which rows make way.
// It is a [Ring] or a [Pool].
type Index interface {
	Set
	// Committed returns what Len was before the transaction.
	Committed() int
	// Bounds returns the oldest id that is held, or next if none is, and the id that the next row will get.
	Bounds() (oldest, next ID)
	// At returns the id of the row with a rank, and ID that of the row in a slot.
	At(rank int) ID
	ID(Slot) ID
	// Free returns how many rows can come before one must make way.
	Free() int
	// Holes returns how many removed rows still take room.
	Holes() int
	// Slots gives None for an id that is not held, and IDs gives -1 for None.
	Slots(ids []ID, into []Slot)
	IDs(slots []Slot, into []ID)

	// Place chooses the slots of the next rows, and changes nothing.
	Place(into []Slot)
	// Insert gives the next ids to placed slots, none of which may be taken.
	Insert(placed []Slot)
	// Delete drops rows that are held, and given oldest first.
	Delete(slots []Slot, why Reason)
	Clear()

	Keeper
}

// Reason is why rows leave a table.
type Reason uint8

// The reasons.
const (
	Overwritten Reason = iota // they make way, and new rows take their slots at once
	Evicted                   // they are the oldest, and a queue has given them out or their frames are needed
	Removed                   // a client has named them, and they may lie anywhere
)

// Keeper is anything that keeps state for a table.
type Keeper interface {
	// Rebuild works out what is not stored from the rows that the index holds, after a replay or a clear.
	// It fails if what was replayed makes no sense.
	Rebuild() error
	// Check compares the state with its invariants, slowly. Tests call it.
	Check() error
}

// Part keeps something about each row, such as its priority or its links. Parts do not know each other.
// The table tells them of whole chunks of rows, and neither call can fail.
type Part interface {
	// Added follows the index's Insert. The slots are those of in's rows from the one numbered from on.
	// The tensors of in that are not fields are in host memory.
	Added(in column.Batch, from int, slots []Slot)
	// Removed comes before the index's Delete.
	Removed(slots []Slot, why Reason)
	Keeper
}

// Values is a part whose value for each row is a column that scans give.
type Values interface {
	// Get gives zeros for None.
	Get(slots []Slot, into []byte)
}

// Settable is Values that appends and updates take, and that gets give.
type Settable interface {
	Values
	// Validate returns fault.Invalid unless every value may be kept.
	Validate(values []byte) error
	// Put skips None. Where a slot repeats, its last value is kept.
	Put(slots []Slot, values []byte)
}

// Get fills into with the values of an array at some slots, and with zeros for None.
func Get[T any](a *state.Array[T], slots []Slot, into []T) {
	values := a.Values()
	for i := range into {
		if into[i] = *new(T); slots[i] != None {
			into[i] = values[slots[i]]
		}
	}
}

// Range fills slots with those of the members of s from a rank on.
func Range(s Set, first int, slots []Slot) []Slot {
	for i := range slots {
		slots[i] = Slot(i)
	}
	s.Select(first, slots)
	return slots
}

// Chunks yields the slots of all the members of s in order, some at a time.
func Chunks(s Set) func(yield func([]Slot) bool) {
	return func(yield func([]Slot) bool) {
		chunk := make([]Slot, min(s.Len(), 4096))
		for first := 0; first < s.Len(); first += len(chunk) {
			if !yield(Range(s, first, chunk[:min(len(chunk), s.Len()-first)])) {
				return
			}
		}
	}
}

// FirstRun returns those of some slots, from the first on, that follow each other. The slots must be in the order of their ids.
func FirstRun(slots []Slot) []Slot {
	isBeyond := func(i int) bool { return int(slots[i]-slots[0]) != i }
	if !isBeyond(len(slots) - 1) {
		return slots
	}
	return slots[:sort.Search(len(slots), isBeyond)]
}

// Fill sets every element of values.
func Fill[T any](values []T, value T) {
	for i := range values {
		values[i] = value
	}
}
