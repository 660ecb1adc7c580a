package storage

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
)

// stacks is the Sharer of a batch that has its stacked fields whole.
//
// A frame that equals one in its own row, or in its stream's previous row, shares that one's slot.
// The table's device compares the bytes, so what comes back is exactly what was sent.
type stacks struct {
	batch
	sources []device.Span // each field's stacks, one frame after another
	matches []int16       // see device.Frames
}

func newStacks(work *device.Work, b batch, n int) (_ Sharer, err error) {
	s, frames := &stacks{batch: b}, device.Frames{Width: b.width, Depth: b.stack, Ring: b.frames.Span()}
	s.sources = make([]device.Span, 0, len(s.fields))
	for _, field := range s.fields {
		source, err := s.layout.split(work, n, s.in[field].Span)
		if err != nil {
			return nil, err
		}
		moved, err := work.Move(source, frames.Ring.GPU)
		if err != nil {
			return nil, err
		}
		s.sources, frames.Stacks = append(s.sources, source), append(frames.Stacks, moved)
	}
	if frames.Previous, err = device.Scratch[int32](work, n); err != nil {
		return nil, err
	}
	s.findPreviousRows(&frames)
	s.matches, err = match(work, frames)
	return s, err
}

// match waits for the ring's device to compare some rows' frames.
func match(work *device.Work, frames device.Frames) ([]int16, error) {
	matches, err := device.Scratch[int16](work, len(frames.Previous)*frames.PerRow())
	if err != nil {
		return nil, err
	}
	stream, err := work.Stream(frames.Ring.GPU)
	if err != nil {
		return nil, err
	}
	return matches, stream.Match(frames, matches)
}

// findPreviousRows fills in the batch's Stored and Previous.
func (s *stacks) findPreviousRows(batch *device.Frames) {
	latest := map[int64]int32{} // each stream's latest row, as device.Frames numbers them
	for row := range batch.Previous {
		stream := s.streamOf(row)
		if _, seen := latest[stream]; !seen && s.streams.Last(stream) != rows.None {
			latest[stream] = int32(len(latest))
			batch.Stored = append(batch.Stored, s.of(s.streams.Last(stream))...)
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

func (s *stacks) Place(row int, slot rows.Slot) (displaced rows.ID) {
	var previous []int32 // nil if the row starts a segment, and so shares nothing with the one before
	if last := s.streams.Last(s.streamOf(row)); last != rows.None {
		previous = s.of(last)
	}
	own, id := s.edit(slot)
	stored := s.next
	for i := range own {
		switch match := int(s.matches[row*s.perRow+i]); {
		case match != device.NoMatch && match < s.perRow:
			own[i] = own[match]
		case match != device.NoMatch && previous != nil && s.reaches(s.age(previous[match-s.perRow])):
			own[i] = previous[match-s.perRow]
		default:
			own[i] = int32(stored % int64(s.capacity))
			stored, displaced, s.fresh = stored+1, max(displaced, s.until.At(own[i])), append(s.fresh, row*s.perRow+i)
		}
		s.until.Set(own[i], id+1)
	}
	s.next = stored
	return displaced
}

func (s *stacks) Write(tx *state.Tx) error {
	return s.write(tx, s.sources, func(at int) (source, frame int) {
		return at % s.perRow / s.stack, at/s.perRow*s.stack + at%s.stack
	})
}
