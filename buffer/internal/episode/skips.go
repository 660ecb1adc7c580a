package episode

import (
	"math/bits"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
)

// skips cross a segment in logarithmic time, as the links of a Fenwick tree do. A row's leap is the lowest
// set bit of its step plus 1, so every second row leaps 1 step, every fourth 2, every eighth 4, and so on.
// A nil *skips keeps nothing.
type skips struct {
	links *Links
	rows  *state.Array[skip]
}

// skip has the rows that lie one leap from a row. Either is None if the segment does not reach that far.
// Like all links to older rows, back may be out of date: read it through older.
type skip struct{ ahead, back rows.Slot }

func leap(step int64) int { return int((step + 1) & -(step + 1)) }

// older returns the slot that a row links back to, or None if the row that was there has gone.
// That slot is then empty or has a newer row, and in both cases comes later in the ring.
func (l *Links) older(slot, linked rows.Slot) rows.Slot {
	if linked == rows.None || l.ring.Offset(linked) >= l.ring.Offset(slot) {
		return rows.None
	}
	return linked
}

func (s *skips) back(slot rows.Slot) rows.Slot { return s.links.older(slot, s.rows.At(slot).back) }

// reset clears the skips of new rows, and returns the array in which those may be changed.
func (s *skips) reset(slots []rows.Slot) []skip {
	if s == nil {
		return nil
	}
	edited := s.rows.Edit(slots)
	for _, slot := range slots {
		edited[slot] = skip{rows.None, rows.None}
	}
	return edited
}

// link adds a segment's newest row. The leaps that end at it start 1, 2, 4 and so on steps behind, up to its own
// leap. Each of those rows is the back link of the one before, and the last is the new row's own.
func (s *skips) link(previous, slot rows.Slot, edited []skip) {
	if s == nil {
		return
	}
	behind := previous
	for range bits.TrailingZeros64(uint64(s.links.step.At(slot) + 1)) {
		s.rows.Set(behind, skip{slot, s.rows.At(behind).back})
		if behind = s.back(behind); behind == rows.None {
			return
		}
	}
	edited[slot].back = behind
}

// shortWalk is the distance up to which following each link costs fewer cache misses than looking for a leap.
const shortWalk = 4

// Walk returns the row that lies some steps ahead of another, or its segment's last row if that is nearer,
// and how many steps that is. The table must have episodes and no windows.
func (l *Links) Walk(slot rows.Slot, most int) (_ rows.Slot, steps int) {
	for next := l.next.Values(); steps < most && next[slot] != rows.None; {
		to, length := next[slot], 1
		if most-steps > shortWalk {
			if ahead, leap := l.skips.rows.At(slot).ahead, leap(l.step.At(slot)); ahead != rows.None && leap <= most-steps {
				to, length = ahead, leap
			}
		}
		slot, steps = to, steps+length
	}
	return slot, steps
}
