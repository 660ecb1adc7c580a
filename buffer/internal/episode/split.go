package episode

import "github.com/replayring/replayring/buffer/internal/rows"

func (l *Links) before(slot rows.Slot) rows.Slot { return l.older(slot, l.previous.At(slot)) }

// split cuts a segment in two at a row that is being removed. The later rows keep their steps, so their windows
// start where they did. The flag on the row before is what lets a replay make the same cut.
func (l *Links) split(slot rows.Slot) {
	l.windows.split(slot)
	l.skips.split(slot)
	if before := l.before(slot); before != rows.None {
		l.next.Set(before, rows.None)
		l.flags.Set(before, l.flags.At(before)|BeforeGap)
	}
	if after := l.next.At(slot); after != rows.None {
		l.previous.Set(after, rows.None)
	}
}

// split drops the windows that hold a row. If one of them was waiting to be completed,
// the row itself becomes the one that waits, and hands that on as it goes.
func (w *windows) split(slot rows.Slot) {
	if w == nil {
		return
	}
	l := w.links
	t, at := l.streams.tailOf(l.stream.At(slot))
	for start, n := slot, 0; start != rows.None && n < w.Length; start, n = l.before(start), n+1 {
		if w.starts.Put(start, false); t.waiting == start {
			l.streams.edit(at).waiting = slot
		}
	}
}

// split drops the leaps that reach a row or pass over it. Those that go ahead start at the row before it and
// at that one's back links, and those that go back start at the row after it and at that one's links ahead.
func (s *skips) split(slot rows.Slot) {
	if s == nil {
		return
	}
	for at := s.links.before(slot); at != rows.None; at = s.back(at) {
		s.rows.Set(at, skip{rows.None, s.rows.At(at).back})
	}
	for at := s.links.next.At(slot); at != rows.None; at = s.rows.At(at).ahead {
		s.rows.Set(at, skip{s.rows.At(at).ahead, rows.None})
	}
}
