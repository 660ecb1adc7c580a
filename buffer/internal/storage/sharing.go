package storage

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Sharer stores the frames of one appended batch: Match, then Place for each row in turn, then Write.
//
// A frame that equals one in its own row, or in its stream's previous row, shares that one's slot.
// The table's device compares the bytes, so what comes back is exactly what was sent.
type Sharer struct {
	*Frames
	in      column.Batch
	last    func(stream int64) rows.Slot
	matches []int16 // see device.Frames
	fresh   []int   // the frames to store, each as its row × perRow + its number in the row
}

// Match waits for the table's device to find the equal frames of a batch of n rows, and must follow
// the transaction's earlier writes. last gives the row that a stream's next row will continue, or None.
func (f *Frames) Match(work *device.Work, in column.Batch, n int, last func(stream int64) rows.Slot) (_ *Sharer, err error) {
	s, batch := &Sharer{Frames: f, in: in, last: last}, device.Frames{Width: f.width, Depth: f.stack, Ring: f.frames.Span()}
	for _, field := range f.fields {
		moved, err := work.Move(in[field].Span, batch.Ring.GPU)
		if err != nil {
			return nil, err
		}
		batch.Stacks = append(batch.Stacks, moved)
	}
	if batch.Previous, err = device.Scratch[int32](work, n); err != nil {
		return nil, err
	}
	if s.matches, err = device.Scratch[int16](work, n*f.perRow); err != nil {
		return nil, err
	}
	if s.fresh, err = device.Scratch[int](work, n*f.perRow); err != nil {
		return nil, err
	}
	s.fresh = s.fresh[:0]
	s.findPreviousRows(&batch)
	stream, err := work.Stream(batch.Ring.GPU)
	if err != nil {
		return nil, err
	}
	return s, stream.Match(batch, s.matches)
}

func (s *Sharer) streamOf(row int) int64 {
	if !s.in.Has(column.Stream) {
		return 0
	}
	return elem.View[int64](s.in[column.Stream].Host)[row]
}

// findPreviousRows fills in the batch's Stored and Previous.
func (s *Sharer) findPreviousRows(batch *device.Frames) {
	latest := map[int64]int32{} // each stream's latest row, as device.Frames numbers them
	for row := range batch.Previous {
		stream := s.streamOf(row)
		if _, seen := latest[stream]; !seen && s.last(stream) != rows.None {
			latest[stream] = int32(len(latest))
			batch.Stored = append(batch.Stored, s.of(s.last(stream))...)
		}
	}
	stored := len(latest)
	for row := range batch.Previous {
		previous, seen := latest[s.streamOf(row)]
		if !seen {
			previous = -1
		}
		batch.Previous[row], latest[s.streamOf(row)] = previous, int32(stored+row)
	}
}

// Place chooses the frames of the table's next row, which is to lie in an empty slot.
// It returns the id below which rows have lost a frame. The table must evict those.
func (s *Sharer) Place(row int, slot rows.Slot) (displaced rows.ID) {
	var previous []int32 // nil if the row starts a segment, and so shares nothing with the one before
	if last := s.last(s.streamOf(row)); last != rows.None {
		previous = s.of(last)
	}
	_, id := s.ring.Bounds()
	own, stored := s.used.Edit([]rows.Slot{slot})[int(slot)*s.perRow:][:s.perRow], s.stored.Get()
	isYoung := func(frame int32) bool { return (s.stored.Get()-1-int64(frame))%int64(s.capacity) < int64(s.reach) }
	for i := range own {
		switch match := int(s.matches[row*s.perRow+i]); {
		case match != device.NoMatch && match < s.perRow:
			own[i] = own[match]
		case match != device.NoMatch && previous != nil && isYoung(previous[match-s.perRow]):
			own[i] = previous[match-s.perRow]
		default:
			own[i] = int32(stored % int64(s.capacity))
			stored, displaced, s.fresh = stored+1, max(displaced, s.until.At(own[i])), append(s.fresh, row*s.perRow+i)
		}
		s.until.Set(own[i], id+1)
	}
	s.stored.Set(stored)
	return displaced
}

// Write queues the new frames, less any that their own batch has overwritten. It packs them on the device
// where their stacks were given, so that a journal downloads only new frames, and none that came from the host.
func (s *Sharer) Write(tx *state.Tx) error {
	fresh := s.fresh[max(0, len(s.fresh)-s.capacity):]
	both, err := device.Scratch[int32](tx.Work, 2*len(fresh))
	if err != nil {
		return err
	}
	sources, slots := both[:len(fresh)], both[len(fresh):] // each frame's place in its field, and in the ring
	for which, field := range s.fields {
		stacks, n := s.in[field].Span, 0
		for i, at := range fresh {
			if row, frame := at/s.perRow, at%s.perRow; frame/s.stack == which {
				sources[n] = int32(row*s.stack + frame%s.stack)
				slots[n] = int32((s.stored.Get() - int64(len(fresh)-i)) % int64(s.capacity))
				n++
			}
		}
		if n == 0 {
			continue
		}
		packed, err := tx.Work.Alloc(stacks.GPU, n*s.width)
		if err != nil {
			return err
		}
		pack := device.Column{Ring: stacks, Stride: s.width, Width: s.width, Slots: sources[:n], Batch: packed}
		if err := tx.Work.Gather([]device.Column{pack}); err != nil {
			return err
		}
		if err := s.frames.Write(tx, slots[:n], packed); err != nil {
			return err
		}
		slots = slots[n:]
	}
	return nil
}
