package storage

import (
	"errors"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
)

// Frames keeps a table's stacked fields. Each group of them has a ring of its own, and knows nothing of the others.
type Frames struct{ groups []*group }

// Streams tells which rows a table's next rows may share frames with.
type Streams interface {
	// Last returns the row that a stream's next row will continue, or None.
	Last(stream int64) rows.Slot
	// CountOpen returns how many streams have such a row. It may take time in proportion.
	CountOpen() int
}

// Sharer stores one appended batch in the side rings: Place for each row in turn, then Write.
type Sharer interface {
	// Place chooses the frames of the table's next row, which is to lie in an empty slot.
	// It returns the id below which rows have lost a frame. The table must evict those.
	Place(row int, slot rows.Slot) (displaced rows.ID)
	// Write queues the new frames, less any that their own batch has overwritten.
	Write(tx *state.Tx) error
}

// Free returns, for each ring, a number of frames that it can store without evicting a row early.
func (f *Frames) Free() (counts []int) {
	for _, g := range f.groups {
		counts = append(counts, g.free())
	}
	return counts
}

// ReadIndex moves each _frame_index of a batch to the host, and checks that it names only frames of its _frames.
func (f *Frames) ReadIndex(work *device.Work, in column.Batch) error {
	for _, g := range f.groups {
		if in.Has(g.indexed.Index) {
			if err := g.readIndex(work, in); err != nil {
				return err
			}
		}
	}
	return nil
}

// Match finds out which frames of a batch of n rows are equal, and may wait for the table's device to do so. It must
// follow the transaction's earlier writes.
func (f *Frames) Match(work *device.Work, in column.Batch, n int, streams Streams) (_ Sharer, err error) {
	all := make(sharers, len(f.groups))
	for i, g := range f.groups {
		all[i].overflow = g.overflow
		if all[i].Sharer, err = g.match(work, in, n, streams); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// sharers is the Sharer of all the side rings. A row that several displace is counted for the first.
type sharers []sideBatch

type sideBatch struct {
	Sharer
	overflow *overflow
}

func (all sharers) Place(row int, slot rows.Slot) (displaced rows.ID) {
	for _, s := range all {
		if below := s.Place(row, slot); below > displaced {
			s.overflow.count(displaced, below)
			displaced = below
		}
	}
	return displaced
}

func (all sharers) Write(tx *state.Tx) error {
	for _, s := range all {
		if err := s.Write(tx); err != nil {
			return err
		}
	}
	return nil
}

// Rebuild implements rows.Keeper.
func (f *Frames) Rebuild() (err error) {
	for _, g := range f.groups {
		err = errors.Join(err, g.Rebuild(), g.overflow.rebuild())
	}
	return err
}

// Check implements rows.Keeper.
func (f *Frames) Check() (err error) {
	for _, g := range f.groups {
		err = errors.Join(err, g.Check(), g.overflow.check())
	}
	return err
}
