package storage

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// match is Frames.Match for one group.
func (g *group) match(work *device.Work, in column.Batch, n int, streams Streams) (Sharer, error) {
	fresh, err := device.Scratch[int](work, n*g.perRow)
	if err != nil {
		return nil, err
	}
	b := batch{group: g, in: in, streams: streams, fresh: fresh[:0], next: g.stored.Get()}
	if in.Has(g.indexed.Index) {
		return newIndexed(work, b, n)
	}
	return newStacks(work, b, n)
}

// batch is what both kinds of a group's Sharer have.
type batch struct {
	*group
	in      column.Batch
	streams Streams
	reach   int   // for the table's streams; 0 until a frame is old enough for that to matter
	fresh   []int // the frames to store, each as its row × perRow + its number in the row
	next    int64 // frames ever stored, with those of the rows that have been placed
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
func (b *batch) age(frame int32) int64 { return b.ageAfter(b.next, frame) }

// reaches reports whether a frame of some age may still be shared.
func (b *batch) reaches(age int64) bool {
	if age < int64(b.leastReach) {
		return true
	}
	if b.reach == 0 {
		b.reach = b.definition.Reach(b.capacity, b.streams.CountOpen())
	}
	return age < int64(b.reach)
}

// write is Sharer.Write. locate says in which of the sources a fresh frame lies, and where.
func (b *batch) write(tx *state.Tx, sources []device.Span, locate func(fresh int) (source, frame int)) error {
	b.stored.Set(b.next)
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
				frames[n], slots[n] = int32(frame), int32((b.next-int64(len(fresh)-i))%int64(b.capacity))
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
