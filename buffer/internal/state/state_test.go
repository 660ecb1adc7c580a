package state

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

const slots = 6

// sample has a member of every kind. doubled is derived from numbers.
type sample struct {
	*Set
	tx                   Tx
	count                *Value[int64]
	numbers, wide, extra *Array[int16]
	column               *Column
	unstored             [slots]int16
	saved                *Saved[[slots]int16]
	derived              *Derived
	doubled              [slots]int16
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newSample(t *testing.T) *sample {
	memory := host.New(0)
	s := &sample{Set: NewSet(memory, memory, 1), tx: Tx{Work: &device.Work{Host: memory, Limit: math.MaxInt}, Journaled: true}}
	used := NewDomain(s.Set, slots, func() (first, count int) { return 4, slots })
	s.count, s.saved = NewCount[int64](s.Set, 0), NewSaved(s.Set, func(old [slots]int16) { s.unstored = old }, func() {})
	s.numbers, s.wide, s.column = NewArray[int16](used, "numbers"), NewWideArray[int16](used, "wide", 2), NewColumn(used, "column", 2)
	s.extra = NewLazyArray[int16](NewDomain(s.Set, slots, func() (first, count int) { return 0, len(s.extra.Values()) }), "extra")
	update := func(stale []int32) {
		for _, slot := range stale {
			s.doubled[slot] = 2 * s.numbers.At(slot)
		}
	}
	s.derived = NewDerived(s.Set, update, func() { update([]int32{0, 1, 2, 3, 4, 5}) })
	_, err := s.Reserve()
	check(t, err)
	t.Cleanup(s.Free)
	return s
}

// stored spells out what a replay must bring back, with an array that was never changed as zeros.
func (s *sample) stored() string {
	extra := append(slices.Clone(s.extra.Values()), make([]int16, slots)...)[:slots]
	return fmt.Sprint(s.count.Get(), s.numbers.Values(), s.wide.Values(), extra, elem.View[int16](s.column.Span().Host), s.doubled)
}

func (s *sample) change(t *testing.T, random *rand.Rand) {
	slot, value := random.Int32N(slots), int16(random.IntN(999))
	switch random.IntN(9) {
	case 0:
		s.count.Set(int64(value))
	case 1:
		s.numbers.Set(slot, value)
		s.derived.Invalidate(slot)
	case 2:
		s.numbers.Edit([]int32{slot, 0, slot})[slot] = value
		s.Rebuild()
	case 3:
		s.wide.Edit([]int32{slot})[2*slot+random.Int32N(2)] = value
	case 4:
		s.extra.Set(slot, value)
	case 5:
		check(t, s.BeforeWrite(&s.tx, AnySlots, slots))
		check(t, s.column.Write(&s.tx, []int32{-1, slot}, device.HostSpan(elem.Bytes([]int16{-1, value}))))
	case 6:
		s.saved.Add(s.unstored)
		s.unstored[slot] = value
	case 7:
		run := s.wide.EditRun([]int32{slot / 2, slot/2 + 1, slot/2 + 2})
		run[random.IntN(len(run))] = value
	case 8:
		s.extra.Put([]int32{slot, 0, slot}, []int16{value, value + 1, value + 2})
	}
	s.Refresh()
}

func TestEveryMemberIsUndoneLoggedAndDumped(t *testing.T) {
	for seed := range uint64(50) {
		random, s, follower := rand.New(rand.NewPCG(seed, 0)), newSample(t), newSample(t)
		expectSame := func(what string, other *sample) {
			t.Helper()
			check(t, other.Untracked(func() error { other.Rebuild(); return nil }))
			if other.stored() != s.stored() {
				t.Fatalf("seed %d: %s gives %s, want %s", seed, what, other.stored(), s.stored())
			}
		}
		for range 20 {
			before := s.stored() + fmt.Sprint(s.unstored)
			for range 1 + random.IntN(8) {
				s.change(t, random)
			}
			change, err := s.Prepare(&s.tx)
			check(t, err)
			check(t, Land(&s.tx, []*Set{s.Set}))
			if random.IntN(2) == 0 {
				check(t, follower.Replay(follower.tx.Work, change))
				s.Commit(&s.tx)
			} else if check(t, s.Undo(&s.tx)); s.stored()+fmt.Sprint(s.unstored) != before {
				t.Fatalf("seed %d: undoing gives %s %v, want %s", seed, s.stored(), s.unstored, before)
			}
			check(t, s.Check())
			expectSame("the log", follower)
		}
		restored := newSample(t)
		check(t, s.Dump(s.tx.Work, func(copyPart func() error) error { return copyPart() },
			func(change effect.Change) error { return restored.Replay(restored.tx.Work, change) }))
		expectSame("a dump", restored)
	}
}

func TestCheckNoticesAnUnfinishedTransaction(t *testing.T) {
	s := newSample(t)
	if s.count.Set(1); s.Check() == nil {
		t.Error("the check passed")
	}
}
