package state

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// longRun is the mean length from which runs of slots are moved faster as extents.
const longRun = 16

// withRuns is With, but names the slots by extents if they lie end to end in long runs, as the steps of a ragged field do.
func (c *Column) withRuns(work *device.Work, slots []int32, batch device.Span) (device.Column, error) {
	column := c.With(slots, batch)
	if column.Stride != column.Width {
		return column, nil
	}
	runs := effect.CountRuns(slots, len(slots)/longRun)
	if runs == 0 {
		return column, nil
	}
	extents, err := device.Scratch[device.Extent](work, runs)
	column.Slots, column.Extents = nil, extents[:0]
	for first, count := range effect.Runs(slots) {
		column.Extents = append(column.Extents, device.Extent{Slot: first, Count: int32(count)})
	}
	return column, err
}
