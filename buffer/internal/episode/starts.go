package episode

import (
	"iter"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/schema"
)

// windows knows which rows start a complete window. A nil *windows keeps nothing.
type windows struct {
	links *Links
	*schema.Sequence
	starts *rows.Subset
}

// WatchWindows has changed told of each row that may have come to start a complete window, or ceased to.
func (l *Links) WatchWindows(changed func(rows.Slot)) { l.windows.starts.Changed = changed }

// Window yields the rows of the complete window that begins at one.
func (l *Links) Window(start rows.Slot) iter.Seq[rows.Slot] {
	return func(yield func(rows.Slot) bool) {
		for slot, n := start, 0; slot != rows.None && n < l.windows.Length && yield(slot); n++ {
			slot = l.next.At(slot)
		}
	}
}

// latestStart returns the highest step at which a complete window starts, given a segment's last row.
func (w *windows) latestStart(last rows.Slot) int64 {
	if w.links.flags.At(last)&EndsEpisode != 0 && w.Ends == schema.Pad {
		return w.links.step.At(last)
	}
	return w.links.step.At(last) - int64(w.Length-1)
}

// isComplete reports whether the window from a row on is complete, given its segment's last row.
func (w *windows) isComplete(first, last rows.Slot) bool {
	return w.links.step.At(first) <= w.latestStart(last)
}

func (w *windows) isOnStride(slot rows.Slot) bool {
	return *w.Stride == 1 || w.links.step.At(slot)%int64(*w.Stride) == 0
}

// complete adds the windows that a run of new rows completes, once those are linked and their tails are saved.
func (w *windows) complete(run []rows.Slot, places []int32) {
	if w == nil {
		return
	}
	l := w.links
	all, steps, next, starts := l.streams.all, l.step.Values(), l.next.Values(), l.lists.earlier[:0]
	for i, slot := range run {
		t := &all[places[i]].tail
		waiting := t.waiting
		if waiting == rows.None || l.previous.At(slot) == rows.None {
			waiting = slot
		}
		for latest := w.latestStart(slot); waiting != rows.None && steps[waiting] <= latest; waiting = next[waiting] {
			if len(starts) == cap(starts) {
				w.starts.Put(true, starts...)
				starts = starts[:0]
			}
			if w.isOnStride(waiting) {
				starts = append(starts, waiting)
			}
		}
		if t.waiting = waiting; l.flags.At(slot)&l.closes != 0 {
			t.waiting = rows.None
		}
	}
	w.starts.Put(true, starts...)
}
