package episode

import "github.com/replayring/replayring/buffer/internal/rows"

func (l *Links) before(slot rows.Slot) rows.Slot { return l.older(slot, l.previous.At(slot)) }

// Separate asks about each row from an id on that continues another, and splits their segment if they must be apart.
func (l *Links) Separate(from rows.ID, apart func(stream int64, earlier, later rows.ID) bool) {
	chunk := make([]rows.Slot, 1024)
	for rank := l.ring.Before(from); rank < l.ring.Len(); rank += len(chunk) {
		for _, slot := range rows.Range(l.ring, rank, chunk[:min(len(chunk), l.ring.Len()-rank)]) {
			if before := l.before(slot); before != rows.None && apart(l.stream.At(slot), l.ring.ID(before), l.ring.ID(slot)) {
				l.split(before, slot)
			}
		}
	}
}

// isolate splits a segment on both sides of a row that is being removed.
func (l *Links) isolate(slot rows.Slot) {
	if before := l.before(slot); before != rows.None {
		l.split(before, slot)
	}
	if after := l.next.At(slot); after != rows.None {
		l.split(slot, after)
	}
}

// split cuts a segment in two between neighbouring rows. The later rows keep their steps, so their windows
// start where they did. The flag on the earlier row is what lets a replay make the same cut.
func (l *Links) split(earlier, later rows.Slot) {
	l.windows.split(earlier, later)
	l.skips.split(earlier, later)
	l.putGapAfter(earlier)
	l.next.Set(earlier, rows.None)
	l.previous.Set(later, rows.None)
}

// split drops the windows that hold both rows. If one of them was waiting to be completed, the later row's now does.
func (w *windows) split(earlier, later rows.Slot) {
	if w == nil {
		return
	}
	l := w.links
	t, at := l.streams.tailOf(l.stream.At(later))
	for start, n := earlier, 1; start != rows.None && n < w.Length; start, n = l.before(start), n+1 {
		if w.starts.Put(false, start); t.waiting == start {
			l.streams.edit(at).waiting = later
		}
	}
}

// split drops the leaps that pass between two rows. Those that go ahead start at the earlier row and at its back links,
// and those that go back start at the later row and at its links ahead.
func (s *skips) split(earlier, later rows.Slot) {
	if s == nil {
		return
	}
	for at := earlier; at != rows.None; at = s.behind(at) {
		s.ahead.Set(at, rows.None)
	}
	for at := later; at != rows.None; at = s.ahead.At(at) {
		s.back.Set(at, rows.None)
	}
}
