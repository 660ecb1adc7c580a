package episode

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// This file has what a client may say about a row's place in its stream: _step, _gap and _position.

// numbers keeps each row's _step. It is neither written, logged nor dumped until a row has one.
type numbers struct {
	values *state.Array[int64] // good only for rows that are Numbered
	inUse  *state.Value[bool]
	domain *state.Domain
}

func newNumbers(s *state.Set, capacity int) *numbers {
	n := &numbers{inUse: state.NewValue(s, false)}
	n.domain = state.NewDomain(s, capacity, func() (first, count int) {
		if n.inUse.Get() {
			count = capacity
		}
		return 0, count
	})
	n.values = state.NewArray[int64](n.domain, "_number")
	return n
}

// Validate checks the _step and _position of a batch in host memory.
func Validate(in column.Batch) error {
	steps, positions := elem.View[int64](in[column.Step].Host), elem.View[int64](in[column.Position].Host)
	if i := slices.IndexFunc(steps, func(step int64) bool { return step < 0 }); i >= 0 {
		return fault.Invalid.Errorf(`"_step" is %d in row %d, want 0 or more`, steps[i], i)
	}
	if i := slices.IndexFunc(positions, func(position int64) bool { return uint64(position) > schema.MaxPosition }); i >= 0 {
		return fault.Invalid.Errorf(`"_position" is %d in row %d, want 0 to %d`, positions[i], i, int64(schema.MaxPosition))
	}
	return nil
}

// UndoBytes is what a batch takes for each row, beyond the UndoBytes of the rows' own domain.
func (l *Links) UndoBytes(in column.Batch) int {
	if l == nil || l.numbers == nil || !in.Has(column.Step) {
		return 0
	}
	return l.numbers.domain.UndoBytes()
}

// place applies a batch's _step, _gap and _position to new rows, whose flags and steps are being edited.
func (l *Links) place(in column.Batch, from int, slots []rows.Slot, flags []Flags, steps []int64) {
	if in.Has(column.Step) {
		given, numbers := elem.View[int64](in[column.Step].Host)[from:], l.numbers.values.Edit(slots)
		l.numbers.inUse.Set(true)
		for i, slot := range slots {
			numbers[slot], flags[slot] = given[i], flags[slot]|Numbered
		}
	}
	if in.Has(column.Gap) {
		for i, gap := range elem.View[bool](in[column.Gap].Host)[from:][:len(slots)] {
			if gap {
				flags[slots[i]] |= BeforeGap
			}
		}
	}
	if in.Has(column.Position) {
		for i, position := range elem.View[int64](in[column.Position].Host)[from:][:len(slots)] {
			steps[slots[i]] = position
		}
	}
}

// follows reports whether a Numbered row may continue its stream's last row.
func (l *Links) follows(last, slot rows.Slot) bool {
	flags, number := l.flags.At(last), l.numbers.values.At(slot)
	return flags&Numbered == 0 || number-1 == l.numbers.values.At(last) || number == 0 && flags&EndsEpisode != 0
}

// Gaps returns the rows.Values of _gap.
func (l *Links) Gaps() rows.Values { return gaps{l.flags} }

type gaps struct{ flags *state.Array[Flags] }

func (g gaps) Get(slots []rows.Slot, into []byte) {
	values := elem.View[bool](into)
	for i := range values {
		values[i] = slots[i] != rows.None && g.flags.At(slots[i])&BeforeGap != 0
	}
}

// Positions returns the rows.Values of _position.
func (l *Links) Positions() rows.Values { return positions{l.step} }

type positions struct{ steps *state.Array[int64] }

func (p positions) Get(slots []rows.Slot, into []byte) {
	rows.Get(p.steps, slots, elem.View[int64](into))
}
