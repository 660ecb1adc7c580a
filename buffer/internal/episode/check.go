package episode

import (
	"fmt"
	"maps"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// Check implements rows.Keeper. It sorts the rows into segments by what is stored, and compares all else with those.
func (l *Links) Check() error {
	open, tails := map[int64][]rows.Slot{}, map[int64]tail{}
	var segments [][]rows.Slot
	for _, slot := range rows.Range(l.ring, 0, make([]rows.Slot, l.ring.Len())) {
		stream := l.stream.At(slot)
		if open[stream] = append(open[stream], slot); l.flags.At(slot)&l.closes != 0 {
			segments = append(segments, open[stream])
			delete(open, stream)
		}
	}
	for stream, segment := range open {
		t := tail{last: segment[len(segment)-1], waiting: rows.None}
		if i := slices.IndexFunc(segment, func(slot rows.Slot) bool { return l.windows != nil && !l.windows.isComplete(slot, t.last) }); i >= 0 {
			t.waiting = segment[i]
		}
		segments, tails[stream] = append(segments, segment), t
	}
	got := map[int64]tail{}
	for at, s := range l.streams.all {
		if found, known := l.streams.find(s.id); !known || int(found) != at {
			return fmt.Errorf("stream %d is not found in its place", s.id)
		}
		if s.tail != closed {
			got[s.id] = tail{last: s.tail.last, waiting: s.tail.waiting}
		}
	}
	if !maps.Equal(got, tails) {
		return fmt.Errorf("the open streams end at %v, want %v", got, tails)
	}
	for _, segment := range segments {
		for i, slot := range segment {
			if !l.isLinked(segment, i) {
				return fmt.Errorf("row %d is wrongly linked", l.ring.ID(slot))
			}
		}
	}
	if l.windows != nil {
		return l.windows.starts.Check()
	}
	return nil
}

func (l *Links) isLinked(segment []rows.Slot, i int) bool {
	at := func(i int) rows.Slot {
		if i < 0 || i >= len(segment) {
			return rows.None
		}
		return segment[i]
	}
	slot, step, w := segment[i], l.step.At(segment[i]), l.windows
	return step == l.step.At(segment[0])+int64(i) && l.next.At(slot) == at(i+1) && l.before(slot) == at(i-1) &&
		(l.skips == nil || l.skips.ahead.At(slot) == at(i+leap(step)) && l.skips.behind(slot) == at(i-leap(step))) &&
		(w == nil || w.starts.Has(slot) == (w.isOnStride(slot) && w.isComplete(slot, segment[len(segment)-1])))
}
