package storage

import (
	"bytes"
	"cmp"
	"hash/maphash"
	"math"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// readIndex is Frames.ReadIndex for one group.
func (g *group) readIndex(work *device.Work, in column.Batch) (err error) {
	index, count := &in[g.indexed.Index], in[g.indexed.Sent].Size/g.width
	if index.Span, err = work.Move(index.Span, nil); err != nil {
		return err
	}
	for at, number := range elem.View[int32](index.Host) {
		if number < 0 || int(number) >= count {
			return fault.Invalid.Errorf("%q[%d][%d] is %d, want at least 0 and below %d, the length of %q",
				g.columns.All[g.indexed.Index].Name, at/g.perRow, at%g.perRow, number, count, g.columns.All[g.indexed.Sent].Name)
		}
	}
	return nil
}

// indexed is the Sharer of a batch with _frames and _frame_index, which ReadIndex has checked.
//
// Equal frames get one number, and frames with the same number share a slot. A stream's first row also shares with the stored one.
type indexed struct {
	batch
	sent  device.Span
	index []int32
	// newest has, for each number, how many frames were stored before its newest copy.
	// A slot would not do, since the batch may overwrite it.
	newest []int64
	last   map[int64]int // each stream's latest row that has been placed
}

// unstored is the newest copy of a frame that has none.
const unstored = math.MinInt64

func newIndexed(work *device.Work, b batch, n int) (_ Sharer, err error) {
	s := &indexed{batch: b, sent: b.in[b.indexed.Sent].Span, last: map[int64]int{}}
	if s.index, err = renumber(work, s.sent, s.width, elem.View[int32](b.in[b.indexed.Index].Host)); err != nil {
		return nil, err
	}
	if s.newest, err = device.Scratch[int64](work, s.sent.Size/s.width); err != nil {
		return nil, err
	}
	for number := range s.newest {
		s.newest[number] = unstored
	}
	return s, s.matchFirstRows(work, n)
}

var hashSeed = maphash.MakeSeed()

// renumber returns a copy of the index in which equal frames have one number, however the client numbered them.
// Repeats that were stored again would push rows out of the table early.
func renumber(work *device.Work, sent device.Span, width int, given []int32) ([]int32, error) {
	sent, err := work.Move(sent, nil)
	if err != nil {
		return nil, err
	}
	count := sent.Size / width
	buckets := 2 << bits.Len(uint(min(count, len(given))))
	scratch, err := device.Scratch[int32](work, len(given)+count+buckets)
	if err != nil {
		return nil, err
	}
	clear(scratch)
	// The last two hold a frame's number plus one, or 0 for none.
	index, firstEqual, byHash := scratch[:len(given)], scratch[len(given):][:count], scratch[len(given)+count:]
	frame := func(number int32) []byte { return sent.Host[int(number)*width:][:width] }
	for i, number := range given {
		if firstEqual[number] == 0 {
			at := int(maphash.Bytes(hashSeed, frame(number)) % uint64(buckets))
			for byHash[at] != 0 && !bytes.Equal(frame(byHash[at]-1), frame(number)) {
				at = (at + 1) % buckets
			}
			byHash[at] = cmp.Or(byHash[at], number+1)
			firstEqual[number] = byHash[at]
		}
		index[i] = firstEqual[number] - 1
	}
	return index, nil
}

func (s *indexed) numbers(row int) []int32 { return s.index[row*s.perRow:][:s.perRow] }

// matchFirstRows compares the first row of each stream with the stored row that it continues,
// so that a frame which two batches both bring is stored once.
func (s *indexed) matchFirstRows(work *device.Work, n int) error {
	frames, numbers := s.firstRows(n)
	if len(numbers) == 0 {
		return nil
	}
	whole, err := work.Pack(s.sent, s.width, numbers)
	if err != nil {
		return err
	}
	if whole, err = work.Move(whole, frames.Ring.GPU); err != nil {
		return err
	}
	frames.Stacks = []device.Span{whole}
	matches, err := match(work, frames)
	if err != nil {
		return err
	}
	for at, equal := range matches {
		if inPrevious := int(equal) - s.perRow; inPrevious >= 0 {
			slot := frames.Stored[at-at%s.perRow+inPrevious]
			s.newest[numbers[at]] = s.next - 1 - s.age(slot)
		}
	}
	return nil
}

// firstRows describes the first row of each stream that has a stored row to continue, and lists the numbers of their frames.
func (s *indexed) firstRows(n int) (frames device.Frames, numbers []int32) {
	frames = device.Frames{Width: s.width, Depth: s.perRow, Ring: s.frames.Span()}
	seen := map[int64]bool{}
	for row := range n {
		stream := s.streamOf(row)
		if seen[stream] {
			continue
		}
		if last := s.streams.Last(stream); last != rows.None {
			seen[stream] = true
			frames.Previous = append(frames.Previous, int32(len(frames.Previous)))
			frames.Stored, numbers = append(frames.Stored, s.of(last)...), append(numbers, s.numbers(row)...)
		}
	}
	return frames, numbers
}

func (s *indexed) Place(row int, slot rows.Slot) (displaced rows.ID) {
	own, id := s.edit(slot)
	stored, stream := s.next, s.streamOf(row)
	previous, follows := s.last[stream]
	s.last[stream] = row
	for i, number := range s.numbers(row) {
		// A row goes when its oldest frame does. A default ring has room to spare for a sixteenth, so only a frame
		// that slides through the stream's stacks is worth sharing for longer.
		age := s.next - 1 - s.newest[number]
		if s.newest[number] == unstored || !s.reaches(age) ||
			follows && age >= int64(s.capacity/16) && !slices.Contains(s.numbers(previous), number) {
			s.newest[number], s.fresh = stored, append(s.fresh, row*s.perRow+i)
			stored, displaced = stored+1, max(displaced, s.until.At(int32(stored%int64(s.capacity))))
		}
		own[i] = int32(s.newest[number] % int64(s.capacity))
		s.until.Set(own[i], id+1)
	}
	s.next = stored
	return displaced
}

func (s *indexed) Write(tx *state.Tx) error {
	return s.write(tx, []device.Span{s.sent}, func(at int) (source, frame int) { return 0, int(s.index[at]) })
}
