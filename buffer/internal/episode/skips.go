package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
)

// skips cross a segment in logarithmic time, as the links of a Fenwick tree do. A row's leap is the lowest
// set bit of its step plus 1, so every second row leaps 1 step, every fourth 2, every eighth 4, and so on.
// A nil *skips keeps nothing.
type skips struct {
	links *Links
	// These are the rows that lie one leap from a row. Either is None if the segment does not reach that far.
	// Like all links to older rows, back may be out of date: read it through behind.
	ahead, back *state.Array[rows.Slot]
}

func leap(step int64) int { return int((step + 1) & -(step + 1)) }

// older returns the slot that a row links back to, or None if the row that was there has gone.
// That slot is then empty or has a newer row, and in both cases comes later in the ring.
func (l *Links) older(slot, linked rows.Slot) rows.Slot {
	if !l.ring.IsOlder(linked, slot) {
		linked = rows.None
	}
	return linked
}

func (s *skips) behind(slot rows.Slot) rows.Slot { return s.links.older(slot, s.back.At(slot)) }

// link adds a run of new rows, given the pairs of neighbours that they have made. It overwrites those.
//
// The leaps that end at a row start 1, 2, 4 and so on steps behind it, up to its own leap. Each of those rows is the
// back link of the one before, and the last is the row's own. All rows take each length together. A row that starts a
// leap of that length has its back link by then, even if it is in the run.
func (s *skips) link(run, earlier, later []rows.Slot) {
	if s == nil {
		return
	}
	rows.Fill(s.ahead.EditRun(run), rows.None)
	copy(s.back.EditRun(run), s.links.previous.Values()[run[0]:])
	for level := 0; ; level++ {
		if earlier, later = s.leaping(level, earlier, later); len(later) == 0 {
			return
		}
		s.ahead.Put(earlier, later)
		back := s.back.Values()
		for i, slot := range later {
			earlier[i] = s.links.older(earlier[i], back[earlier[i]])
			back[slot] = earlier[i]
		}
	}
}

// leaping keeps those pairs of rows, 2^level steps apart, in which the earlier row is there and leaps to the later.
// That is half of them, in no order, so it takes no branch.
func (s *skips) leaping(level int, earlier, later []rows.Slot) (_, _ []rows.Slot) {
	steps, earlier, n := s.links.step.Values(), earlier[:len(later)], 0
	for i, slot := range later {
		from := earlier[i]
		earlier[n], later[n] = from, slot
		n += int(steps[slot]>>(level&63)&^int64(from>>31)) & 1 // None has its sign bit set
	}
	return earlier[:n], later[:n]
}

// shortWalk is the distance up to which following each link costs fewer cache misses than looking for a leap.
const shortWalk = 4

// Walk returns the row that lies some steps ahead of another, or its segment's last row if that is nearer,
// and how many steps that is. None stays None. The table must have episodes and no windows.
func (l *Links) Walk(slot rows.Slot, most int) (_ rows.Slot, steps int) {
	for next := l.next.Values(); steps < most && slot != rows.None && next[slot] != rows.None; {
		to, length := next[slot], 1
		if most-steps > shortWalk {
			if ahead, leap := l.skips.ahead.At(slot), leap(l.step.At(slot)); ahead != rows.None && leap <= most-steps {
				to, length = ahead, leap
			}
		}
		slot, steps = to, steps+length
	}
	return slot, steps
}

// walkBack is Walk towards the segment's first row that is still held.
func (l *Links) walkBack(slot rows.Slot, most int) (_ rows.Slot, steps int) {
	for steps < most && slot != rows.None && l.before(slot) != rows.None {
		to, length := l.before(slot), 1
		if behind, leap := l.skips.behind(slot), leap(l.step.At(slot)); behind != rows.None && leap <= most-steps {
			to, length = behind, leap
		}
		slot, steps = to, steps+length
	}
	return slot, steps
}
