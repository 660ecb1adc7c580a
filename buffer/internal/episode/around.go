package episode

import (
	"math"
	"runtime"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

const (
	rangesTogether = 32       // take each step together, so that their cache misses overlap
	linkShare      = 16 << 10 // links that are worth a core
	linksPerLine   = state.CacheLine / 4
)

// Around is the rows at one range of offsets from each of some origins. Its slices are scratch memory.
type Around struct {
	// Slots has the ranges end to end, with None where the origin's segment has no row at an offset.
	Slots []rows.Slot

	links  *Links
	length int // of a range
	// A range is walked outwards from its anchor, which is the place in it whose offset is nearest to 0.
	anchor  int
	starts  []rows.Slot // the row at each range's anchor, or None
	nearest []rows.Slot // that row, or else the last on the way to it
}

// Windows returns the slots of the windows that begin at starts, end to end, with None for padding.
func (l *Links) Windows(work *device.Work, starts []rows.Slot) ([]rows.Slot, error) {
	around, err := l.Around(work, starts, 0, l.windows.Length)
	return around.Slots, err
}

// Around finds the rows at the offsets from one up to, but not including, another. An origin of None has no rows around it.
func (l *Links) Around(work *device.Work, origins []rows.Slot, from, to int) (a Around, err error) {
	offset, count := min(max(from, 0), to-1), math.MaxInt
	a = Around{links: l, length: to - from, anchor: offset - from, starts: origins, nearest: origins}
	if len(origins) <= count/a.length {
		count = len(origins) * a.length
	}
	if a.Slots, err = device.Scratch[rows.Slot](work, count); err != nil {
		return a, err
	}
	if offset != 0 {
		if a.starts, a.nearest, err = l.seek(work, origins, offset); err != nil {
			return a, err
		}
	}
	walkAround.Run(a, len(origins), 1+linkShare/a.length)
	return a, nil
}

var walkAround = parallel.NewLoop((*Around).walk)

func (a *Around) walk(from, to int) {
	for length := a.length; from < to; from += rangesTogether {
		starts := a.starts[from:min(to, from+rangesTogether)]
		slots := a.Slots[from*length:][:len(starts)*length]
		for i, start := range starts {
			slots[i*length+a.anchor] = start
		}
		if ahead := length - 1 - a.anchor; ahead > 0 {
			touch(a.links.next.Values(), starts, 0, ahead-1)
			a.walkAhead(slots)
		}
		if a.anchor > 0 {
			touch(a.links.previous.Values(), starts, 1-a.anchor, 0)
			a.walkBack(slots)
		}
	}
}

// touch loads the links that lie from some slots to some others beside each start, both included. A stream's rows often
// lie side by side, and this spares their walk a miss on each line. The loop is short, so that many misses overlap.
func touch(links, starts []rows.Slot, from, to int) {
	last := uint(len(links) - 1)
	for beside := from; beside < to+linksPerLine; beside += linksPerLine {
		shift := min(beside, to)
		for _, start := range starts {
			runtime.KeepAlive(links[min(uint(int(start)+shift), last)])
		}
	}
}

func (a *Around) walkAhead(slots []rows.Slot) {
	next, length := a.links.next.Values(), a.length
	for step := a.anchor + 1; step < length; step++ {
		for i := step; i < len(slots); i += length {
			slot := slots[i-1]
			if slot != rows.None {
				slot = next[slot]
			}
			slots[i] = slot
		}
	}
}

func (a *Around) walkBack(slots []rows.Slot) {
	l, length := a.links, a.length
	for step := a.anchor - 1; step >= 0; step-- {
		for i := step; i < len(slots); i += length {
			slot := slots[i+1]
			if slot != rows.None {
				slot = l.before(slot)
			}
			slots[i] = slot
		}
	}
}

// RepeatEdges replaces each None in Slots with the nearest row of its origin's segment, which may lie outside the range.
func (a *Around) RepeatEdges() {
	for i, nearest := range a.nearest {
		slots := a.Slots[i*a.length:][:a.length]
		if slots[0] != rows.None && slots[a.length-1] != rows.None {
			continue
		}
		slots[a.anchor] = nearest
		for step := a.anchor + 1; step < len(slots); step++ {
			if slots[step] == rows.None {
				slots[step] = slots[step-1]
			}
		}
		for step := a.anchor - 1; step >= 0; step-- {
			if slots[step] == rows.None {
				slots[step] = slots[step+1]
			}
		}
	}
}
