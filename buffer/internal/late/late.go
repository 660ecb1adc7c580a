// Package late keeps which of its late fields each row has.
package late

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Column is the name under which the rows' sets are stored.
const Column = "_has"

// Set is some late fields, with a bit for each in the order of their names.
type Set = uint64

// Fields is the part that keeps each row's Set. The bytes of a field that a row lacks are whatever its slot held before,
// so every read must go through Having.
type Fields struct {
	index   rows.Index
	columns *column.List
	has     *state.Array[Set]
	lacking *state.Array[int] // by bit: how many rows lack that field
}

// New declares the late fields of a table that has some.
func New(s *state.Set, slots *state.Domain, index rows.Index, columns *column.List) *Fields {
	return &Fields{index, columns, state.NewArray[Set](slots, Column), state.NewArray[int](state.NewDomain(s, len(columns.Late), nil), "")}
}

// Of returns the set of one late field, given its column.
func (f *Fields) Of(field int) Set { return 1 << slices.Index(f.columns.Late, field) }

// All returns the set of all the late fields.
func (f *Fields) All() Set { return 1<<len(f.columns.Late) - 1 }

// Has returns the late fields that a row has.
func (f *Fields) Has(slot rows.Slot) Set { return f.has.At(slot) }

// Names returns the names of some late fields.
func (f *Fields) Names(set Set) (names []string) {
	for ; set != 0; set &= set - 1 {
		names = append(names, f.columns.All[f.columns.Late[bits.TrailingZeros64(set)]].Name)
	}
	return names
}

// Lacking returns the fields that any row lacks.
func (f *Fields) Lacking() (set Set) {
	for bit, count := range f.lacking.Values() {
		if count > 0 {
			set |= 1 << bit
		}
	}
	return set
}

// Having returns a copy of some slots, with None for each row that lacks a field.
func (f *Fields) Having(work *device.Work, field int, slots []rows.Slot) ([]rows.Slot, error) {
	having, err := device.Scratch[rows.Slot](work, len(slots))
	bit := f.Of(field)
	for i := range having {
		if having[i] = slots[i]; slots[i] != rows.None && f.has.At(slots[i])&bit == 0 {
			having[i] = rows.None
		}
	}
	return having, err
}

// Given returns the late fields of which a batch has tensors.
func (f *Fields) Given(in column.Batch) (set Set) {
	for bit, field := range f.columns.Late {
		if in.Has(field) {
			set |= 1 << bit
		}
	}
	return set
}

// Put says that a row now has some more fields.
func (f *Fields) Put(slot rows.Slot, set Set) {
	if gained := set &^ f.has.At(slot); gained != 0 {
		f.count(gained, -1)
		f.has.Set(slot, f.has.At(slot)|gained)
	}
}

func (f *Fields) count(lacked Set, change int) {
	for ; lacked != 0; lacked &= lacked - 1 {
		bit := int32(bits.TrailingZeros64(lacked))
		f.lacking.Set(bit, f.lacking.At(bit)+change)
	}
}

// Added implements rows.Part. A row has each field that the batch gives, unless the batch's _has says otherwise.
func (f *Fields) Added(in column.Batch, from int, slots []rows.Slot) {
	has, given := f.has.Edit(slots), f.Given(in)
	for _, slot := range slots {
		has[slot] = given
	}
	for bit, field := range f.columns.Late {
		lacking := 0
		if said := f.columns.All[field].Has; !in.Has(field) {
			lacking = len(slots)
		} else if in.Has(said) {
			for i, slot := range slots {
				if in[said].Host[from+i] == 0 {
					has[slot] &^= 1 << bit
					lacking++
				}
			}
		}
		f.count(1<<bit, lacking)
	}
}

// Removed implements rows.Part.
func (f *Fields) Removed(slots []rows.Slot, _ rows.Reason) {
	for _, slot := range slots {
		f.count(f.All()&^f.has.At(slot), -1)
	}
}

// recount returns how many rows lack each field.
func (f *Fields) recount() ([]int, error) {
	lacking := make([]int, len(f.columns.Late))
	for slots := range rows.Chunks(f.index) {
		for _, slot := range slots {
			if f.has.At(slot)&^f.All() != 0 {
				return nil, fault.Malformed.Errorf("row %d has the late fields %b, and there are only %d", f.index.ID(slot), f.has.At(slot), len(lacking))
			}
			for lacked := f.All() &^ f.has.At(slot); lacked != 0; lacked &= lacked - 1 {
				lacking[bits.TrailingZeros64(lacked)]++
			}
		}
	}
	return lacking, nil
}

// Rebuild implements rows.Keeper.
func (f *Fields) Rebuild() error {
	lacking, err := f.recount()
	for bit, count := range lacking {
		f.lacking.Set(int32(bit), count)
	}
	return err
}

// Check implements rows.Keeper.
func (f *Fields) Check() error {
	lacking, err := f.recount()
	if err == nil && !slices.Equal(lacking, f.lacking.Values()) {
		err = fmt.Errorf("the late fields are counted as lacking in %v rows, want %v", f.lacking.Values(), lacking)
	}
	return err
}
