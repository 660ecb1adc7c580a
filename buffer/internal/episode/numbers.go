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

// takesPlacement reports whether those three count. A table with frames and no episodes ignores them.
func (l *Links) takesPlacement() bool { return l.numbers != nil }

// mayRenumber reports whether a row may continue an open segment's last row although its _step is not the next.
func (l *Links) mayRenumber(last rows.Slot, number int64) bool {
	flags := l.flags.At(last)
	return flags&Numbered == 0 || number == 0 && flags&EndsEpisode != 0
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
