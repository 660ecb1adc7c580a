package episode

import (
	"runtime"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

const (
	windowsTogether = 32       // take each step together, so that their cache misses overlap
	linkShare       = 16 << 10 // links that are worth a core
	linksPerLine    = state.CacheLine / 4
)

// Windows returns the slots of the windows that begin at starts, end to end, with None for padding.
func (l *Links) Windows(work *device.Work, starts []rows.Slot) ([]rows.Slot, error) {
	length := l.windows.Length
	slots, err := device.Scratch[rows.Slot](work, len(starts)*length)
	if err != nil {
		return nil, err
	}
	walkWindows.Run(windowWalk{l.next.Values(), starts, slots, length}, len(starts), 1+linkShare/length)
	return slots, nil
}

// windowWalk is the arguments of Windows.
type windowWalk struct {
	next, starts, slots []rows.Slot
	length              int
}

var walkWindows = parallel.NewLoop((*windowWalk).walk)

func (w *windowWalk) walk(from, to int) {
	for next, length := w.next, w.length; from < to; from += windowsTogether {
		starts := w.starts[from:min(to, from+windowsTogether)]
		slots := w.slots[from*length:][:len(starts)*length]
		for i, start := range starts {
			slots[i*length] = start
			// A stream's rows often lie side by side. Loading those links now spares the walk a miss on each line.
			for ahead := int(start); ahead < min(len(next), int(start)+length+linksPerLine); ahead += linksPerLine {
				runtime.KeepAlive(next[ahead])
			}
		}
		for step := 1; step < length; step++ {
			for i := step; i < len(slots); i += length {
				slot := slots[i-1]
				if slot != rows.None {
					slot = next[slot]
				}
				slots[i] = slot
			}
		}
	}
}
