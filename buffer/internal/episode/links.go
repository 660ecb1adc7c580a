// Package episode links each row to its neighbours in its stream, and follows those links for windows,
// n-step returns and futures.
//
// Links never leave a segment: the rows of one stream between two gaps or, unless windows cross them,
// two ends of episodes. Only each row's stream, step and flags are stored, and the _step of each open segment's
// last row. The links follow from those.
package episode

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Links is the part that keeps streams. It is the rows.Values of _stream.
type Links struct {
	ring   *rows.Ring
	stream *state.Array[int64]
	step   *state.Array[int64] // the row's place in its segment
	flags  *state.Array[Flags]
	closes Flags // those that end a segment

	// next leads to a newer row, so it is good for as long as its own row is held. It is None at a segment's end.
	next *state.Array[rows.Slot]
	// previous leads to an older row, which may have gone since: read it through before.
	previous *state.Array[rows.Slot]
	streams  *streams

	numbers *state.Sparse[int64] // stores the tails' numbers; nil without episodes
	skips   *skips               // nil unless samples may look ahead
	windows *windows             // nil unless draws are windows
	batch   batch
}

// Flags say how a row ends. They are stored, and keep their values.
type Flags uint8

// The flags.
const (
	Terminated Flags = 1 << iota
	EndsEpisode
	BeforeGap
	Numbered // it came with a _step
)

// tail is the end of a stream's open segment: the held row that the stream's next row will continue.
type tail struct {
	last    rows.Slot
	waiting rows.Slot // the oldest row whose window is not yet complete, or None
	number  int64     // the last row's _step, if it is Numbered
}

// closed is the tail of a stream whose next row will start a segment.
var closed = tail{last: rows.None, waiting: rows.None}

func (t tail) isOpen() bool { return t.last != rows.None }

// New declares the links of a table that has episodes or frames.
func New(s *state.Set, ring *rows.Ring, definition *schema.Table, columns *column.List) *Links {
	l := &Links{
		ring:     ring,
		stream:   state.NewArray[int64](ring.Domain, "_stream"),
		step:     state.NewArray[int64](ring.Domain, "_step"),
		flags:    state.NewArray[Flags](ring.Domain, "_marks"),
		closes:   BeforeGap | EndsEpisode,
		next:     state.NewArray[rows.Slot](ring.Domain, ""),
		previous: state.NewArray[rows.Slot](ring.Domain, ""),
		streams:  newStreams(s, definition.Capacity),
		batch:    batch{endColumns: [2]int{columns.WithRole(column.Terminated), columns.WithRole(column.Truncated)}},
	}
	if definition.Episodes != nil {
		l.numbers = state.NewSparse(ring.Domain, "_number", l.keepsNumber, l.numberOf)
	}
	if sequence := definition.Sequence; sequence != nil {
		l.windows = &windows{l, sequence, rows.NewSubset(s, ring)}
		if sequence.Ends == schema.Cross {
			l.closes = BeforeGap
		}
	} else if definition.Episodes != nil {
		l.skips = &skips{l, state.NewArray[skip](ring.Domain, "")}
	}
	return l
}

// Drawable returns the rows that a draw can start at.
func (l *Links) Drawable() rows.Set {
	if l.windows != nil {
		return l.windows.starts
	}
	return l.ring
}

// Get implements rows.Values.
func (l *Links) Get(slots []rows.Slot, into []byte) {
	rows.Get(l.stream, slots, elem.View[int64](into))
}

// Place returns a row's stream, and its step in its segment.
func (l *Links) Place(slot rows.Slot) (stream, step int64) { return l.stream.At(slot), l.step.At(slot) }

// Last returns the row that a stream's next row will continue, or None.
func (l *Links) Last(stream int64) rows.Slot {
	t, _ := l.streams.tailOf(stream)
	return t.last
}

// Together returns how many of the rows that are placed in some slots can be added as one chunk.
//
// A chunk's evictions come before all its rows. That is the same as adding the rows one by one, unless one
// evicts a stream's last row, which an earlier row of the chunk might have continued. So the chunk stops there.
func (l *Links) Together(placed []rows.Slot) int {
	next, flags := l.next.Values(), l.flags.Values()
	for i := max(1, l.ring.Free()); i < len(placed); i++ {
		if slot := placed[i]; next[slot] == rows.None && flags[slot]&l.closes == 0 {
			return i
		}
	}
	return len(placed)
}

// Added implements rows.Part. It needs what ReadBatch has read.
func (l *Links) Added(in column.Batch, from int, slots []rows.Slot) {
	given, streams, flags, steps := elem.View[int64](in[column.Stream].Host), l.stream.Edit(slots), l.flags.Edit(slots), l.step.Edit(slots)
	for i, slot := range slots {
		if streams[slot], flags[slot], steps[slot] = 0, l.batch.flags[from+i], 0; given != nil {
			streams[slot] = given[from+i]
		}
	}
	var numbers []int64
	if l.numbers != nil {
		numbers = l.mark(in, from, slots, flags, steps)
	}
	l.link(slots, l.batch.places[from:], numbers, steps)
}

// link adds rows to the streams at some places. If they come with numbers, it puts a gap where those do not follow.
// A row that starts a segment keeps its step, and the others count on from there.
func (l *Links) link(slots []rows.Slot, places []int32, numbers, steps []int64) {
	flags, next, previous := l.flags.Values(), l.next.Edit(slots), l.previous.Edit(slots)
	skips := l.skips.reset(slots)
	var t *tail
	for i, slot := range slots {
		if i == 0 || places[i] != places[i-1] {
			t = l.streams.edit(places[i])
		}
		if numbers != nil {
			if t.isOpen() && !l.mayFollow(t, numbers[i]) {
				l.cut(t)
			}
			t.number = numbers[i]
		}
		if next[slot], previous[slot] = rows.None, t.last; t.isOpen() {
			steps[slot] = steps[t.last] + 1
			l.next.Set(t.last, slot)
			l.skips.link(t.last, slot, skips)
		}
		t.last = slot
		if l.windows.complete(t); flags[slot]&l.closes != 0 {
			*t = closed
		}
	}
}

// Removed implements rows.Part.
func (l *Links) Removed(slots []rows.Slot, why rows.Reason) {
	next := l.next.Values()
	for _, slot := range slots {
		if why == rows.Removed {
			l.isolate(slot)
		}
		if l.windows != nil {
			l.windows.starts.Put(slot, false)
		} else if next[slot] != rows.None {
			continue // no tail can name it
		}
		switch t, at := l.streams.tailOf(l.stream.At(slot)); slot {
		case t.last:
			*l.streams.edit(at) = closed
		case t.waiting:
			l.streams.edit(at).waiting = next[slot]
		}
	}
}

// Cut puts a gap after the last row of some streams, or of all: their next rows will start new segments.
func (l *Links) Cut(streams []int64, all bool) {
	if all {
		streams = l.OpenStreams()
	}
	_, next := l.ring.Bounds()
	l.CutBelow(next, streams)
}

// CutBelow is Cut for those of some streams, which may repeat, whose last row has a lower id.
func (l *Links) CutBelow(id rows.ID, streams []int64) {
	for i, stream := range streams {
		if i > 0 && stream == streams[i-1] {
			continue
		}
		if t, at := l.streams.tailOf(stream); t.isOpen() && l.ring.ID(t.last) < id {
			l.cut(l.streams.edit(at))
		}
	}
}

// cut ends an open segment with a gap. Its tail is being edited.
func (l *Links) cut(t *tail) {
	l.flags.Set(t.last, l.flags.At(t.last)|BeforeGap)
	*t = closed
}

// OpenStreams returns the streams whose next row would continue a held one, in no order.
func (l *Links) OpenStreams() (open []int64) {
	for _, s := range l.streams.all {
		if s.tail.isOpen() {
			open = append(open, s.id)
		}
	}
	return open
}

// Rebuild implements rows.Keeper.
func (l *Links) Rebuild() error {
	for at, s := range l.streams.all {
		if s.tail.isOpen() {
			*l.streams.edit(int32(at)) = closed
		}
	}
	if l.windows != nil {
		l.windows.starts.Clear()
	}
	var places []int32
	for slots := range rows.Chunks(l.ring) {
		places = places[:0]
		for _, slot := range slots {
			id := l.ring.ID(slot)
			if step := l.step.At(slot); uint64(step) > schema.MaxPosition+uint64(id) {
				return fault.Malformed.Errorf("row %d is at step %d of its stream", id, step)
			}
			if l.flags.At(slot)&Numbered != 0 && l.numbers == nil {
				return fault.Malformed.Errorf("row %d has a _step, and the table has no episodes", id)
			}
			places = append(places, l.streams.place(l.stream.At(slot), id))
		}
		l.link(slots, places, nil, l.step.Edit(slots))
		l.streams.tidy()
	}
	l.restoreNumbers()
	return nil
}
