package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

// stacks is consecutive wide columns that read as many slots of one ring, as obs and next_obs do from a ring of frames.
// Gathered side by side, each finds in the cache the frames that it shares with the others.
type stacks []device.Column

// leadingStacks returns the stacks that some columns begin with. It returns none for a single column,
// or for a batch so large that it is written past the cache.
func leadingStacks(columns []device.Column) stacks {
	first, n := &columns[0], 1
	for first.Width >= wideBytes && n < len(columns) {
		c := &columns[n]
		if start(c.Ring.Host) != start(first.Ring.Host) || c.Width != first.Width || c.Extents != nil || len(c.Slots) != len(first.Slots) {
			break
		}
		n++
	}
	if n == 1 || n*len(first.Slots)*first.Width >= uncachedBytes {
		return nil
	}
	return columns[:n]
}

var gatherStacks = parallel.NewLoop((*stacks).gatherRows)

func (s stacks) gather() { gatherStacks.Run(s, len(s[0].Slots), 1+shareBytes/(len(s)*s[0].Width)) }

func (s *stacks) gatherRows(from, to int) {
	for row := from; row < to; row++ {
		for i := range *s {
			c := &(*s)[i]
			frame := c.Batch.Slice(row*c.Width, (row+1)*c.Width).Host
			if at := int(c.Slots[row]) * c.Stride; c.Slots[row] >= 0 {
				copy(frame, c.Ring.Slice(at, at+c.Width).Host)
			} else {
				clear(frame)
			}
		}
	}
}
