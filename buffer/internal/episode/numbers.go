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

// mark applies a batch's _step, _gap and _position to new rows, whose flags and steps are being edited.
// It returns the rows' _step, or nil.
func (l *Links) mark(in column.Batch, from int, slots []rows.Slot, flags []Flags, steps []int64) (numbers []int64) {
	if in.Has(column.Step) {
		numbers = elem.View[int64](in[column.Step].Host)[from:]
		l.numbers.Changed(slots)
		for _, slot := range slots {
			flags[slot] |= Numbered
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
	return numbers
}

// mayFollow reports whether a row with a _step may continue an open segment.
func (l *Links) mayFollow(t *tail, number int64) bool {
	flags := l.flags.At(t.last)
	return flags&Numbered == 0 || number-1 == t.number || number == 0 && flags&EndsEpisode != 0
}

// keepsNumber reports whether a slot has a row whose _step is still needed, because the next row may continue it.
func (l *Links) keepsNumber(slot rows.Slot) bool {
	return l.flags.At(slot)&(Numbered|l.closes) == Numbered && l.next.At(slot) == rows.None && l.ring.Has(slot)
}

func (l *Links) numberOf(slot rows.Slot) int64 {
	t, _ := l.streams.tailOf(l.stream.At(slot))
	return t.number
}

// restoreNumbers gives the tails their _step after a replay.
func (l *Links) restoreNumbers() {
	if l.numbers == nil {
		return
	}
	numbers := l.numbers.TakeReplayed()
	for at := range l.streams.all {
		if t := l.streams.all[at].tail; numbers != nil && t.isOpen() {
			l.streams.edit(int32(at)).number = numbers[t.last]
		}
	}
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
