package state

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Extents are runs of slots that a transaction writes, in one or more columns that each lie alone.
type Extents struct {
	runs  []device.Extent
	slots []int32 // the same, one by one; nil unless a log or a backlog needs them
}

// Extents readies some runs for WriteExtents. They must not overlap, nor change until the transaction ends.
func (s *Set) Extents(tx *Tx, runs []device.Extent) (e Extents, err error) {
	tx.Work.Keep(device.HostSpan(elem.Bytes(runs)))
	if e.runs = runs; !tx.Journaled && len(s.backlogs) == 0 {
		return e, nil
	}
	if e.slots, err = device.Scratch[int32](tx.Work, (&device.Column{Extents: runs}).Rows()); err != nil {
		return e, err
	}
	rest := e.slots
	for _, run := range runs {
		for i := range rest[:run.Count] {
			rest[i] = (run.Slot + int32(i)) | run.Slot>>31 // a run that is skipped stays at -1
		}
		rest = rest[run.Count:]
	}
	return e, nil
}

// WithExtents is With for runs of slots.
func (c *Column) WithExtents(runs []device.Extent, batch device.Span) device.Column {
	column := c.With(nil, batch)
	column.Extents = runs
	return column
}

// WriteExtents is Write for runs of slots, of which there is at least one.
func (c *Column) WriteExtents(tx *Tx, e Extents, batch device.Span) error {
	return c.write(tx, e.slots, c.WithExtents(e.runs, batch))
}
