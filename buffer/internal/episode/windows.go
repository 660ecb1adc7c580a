package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
)

// windows knows which rows start a complete window. A nil *windows keeps nothing.
type windows struct {
	links *Links
	*schema.Sequence
	starts *rows.Subset
}

// isComplete reports whether the window from a row on is complete, given its segment's last row.
func (w *windows) isComplete(first, last rows.Slot) bool {
	l := w.links
	return l.step.At(last)-l.step.At(first) >= int64(w.Length-1) || w.Ends == schema.Pad && l.flags.At(last)&EndsEpisode != 0
}

func (w *windows) isOnStride(slot rows.Slot) bool {
	return *w.Stride == 1 || w.links.step.At(slot)%int64(*w.Stride) == 0
}

// complete adds the windows that a segment's newest row completes.
func (w *windows) complete(t *tail) {
	if w == nil {
		return
	}
	if t.waiting == rows.None {
		t.waiting = t.last
	}
	for ; t.waiting != rows.None && w.isComplete(t.waiting, t.last); t.waiting = w.links.next.At(t.waiting) {
		if w.isOnStride(t.waiting) {
			w.starts.Put(t.waiting, true)
		}
	}
}

// Windows returns the slots of the windows that begin at starts, end to end, with None for padding.
func (l *Links) Windows(work *device.Work, starts []rows.Slot) ([]rows.Slot, error) {
	length, next := l.windows.Length, l.next.Values()
	slots, err := device.Scratch[rows.Slot](work, len(starts)*length)
	if err != nil {
		return nil, err
	}
	for i, start := range starts {
		slots[i*length] = start
	}
	// All windows take each step together, so that their cache misses overlap.
	for step := 1; step < length; step++ {
		for i := step; i < len(slots); i += length {
			slot := slots[i-1]
			if slot != rows.None {
				slot = next[slot]
			}
			slots[i] = slot
		}
	}
	return slots, nil
}
