package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
)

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
