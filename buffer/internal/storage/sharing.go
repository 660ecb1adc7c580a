package storage

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Sharer stores the frames of one appended batch: Place for each row in turn, then Write.
type Sharer interface {
	// Place chooses the frames of the table's next row, which is to lie in an empty slot.
	// It returns the id below which rows have lost a frame. The table must evict those.
	Place(row int, slot rows.Slot) (displaced rows.ID)
	// Write queues the new frames, less any that their own batch has overwritten.
	Write(tx *state.Tx) error
}

// Match finds out which frames of a batch of n rows are equal, and may wait for the table's device to do so. It must
// follow the transaction's earlier writes. last gives the row that a stream's next row will continue, or None.
func (f *Frames) Match(work *device.Work, in column.Batch, n int, last func(stream int64) rows.Slot) (Sharer, error) {
	fresh, err := device.Scratch[int](work, n*f.perRow)
	if err != nil {
		return nil, err
	}
	b := batch{Frames: f, in: in, last: last, fresh: fresh[:0]}
	if f.columns.IndexesFrames(in) {
		return newIndexed(work, b, n)
	}
	return newStacks(work, b, n)
}

// batch is what both kinds of Sharer have.
type batch struct {
	*Frames
	in    column.Batch
	last  func(stream int64) rows.Slot
	fresh []int // the frames to store, each as its row × perRow + its number in the row
}

func (b *batch) streamOf(row int) int64 {
	if !b.in.Has(column.Stream) {
		return 0
	}
	return elem.View[int64](b.in[column.Stream].Host)[row]
}

// edit returns the list of frames of the table's next row, to be filled in, and that row's id.
func (b *batch) edit(slot rows.Slot) (own []int32, id rows.ID) {
	_, id = b.ring.Bounds()
	return b.used.Edit([]rows.Slot{slot})[int(slot)*b.perRow:][:b.perRow], id
}

// age returns how many frames have been stored since the one in a slot.
func (b *batch) age(frame int32) int64 {
	return (b.stored.Get() - 1 - int64(frame)) % int64(b.capacity)
}

// write is Sharer.Write. locate says in which of the sources a fresh frame lies, and where.
func (b *batch) write(tx *state.Tx, sources []device.Span, locate func(fresh int) (source, frame int)) error {
	fresh := b.fresh[max(0, len(b.fresh)-b.capacity):]
	both, err := device.Scratch[int32](tx.Work, 2*len(fresh))
	if err != nil {
		return err
	}
	frames, slots := both[:len(fresh)], both[len(fresh):] // each frame's place in its source, and in the ring
	for which, span := range sources {
		n := 0
		for i, at := range fresh {
			if source, frame := locate(at); source == which {
				frames[n], slots[n] = int32(frame), int32((b.stored.Get()-int64(len(fresh)-i))%int64(b.capacity))
				n++
			}
		}
		if n == 0 {
			continue
		}
		if err := b.frames.WritePicked(tx, slots[:n], frames[:n], span); err != nil {
			return err
		}
		frames, slots = frames[n:], slots[n:]
	}
	return nil
}
