// Package episode links each row to its neighbours in its stream, and follows those links for windows,
// n-step returns, futures, the steps around a row and whole episodes.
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
	lists   lists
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
		flags:    state.NewArray[Flags](ring.Domain, FlagsColumn),
		closes:   BeforeGap | EndsEpisode,
		next:     state.NewArray[rows.Slot](ring.Domain, ""),
		previous: state.NewArray[rows.Slot](ring.Domain, ""),
		streams:  newStreams(s, definition.Capacity),
		batch:    batch{endColumns: [2]int{columns.WithRole(column.Terminated), columns.WithRole(column.Truncated)}},
	}
	l.lists.init(definition.Capacity)
	if definition.Episodes != nil {
		l.numbers = state.NewSparse(ring.Domain, "_number", l.keepsNumber, l.numberOf)
	}
	if sequence := definition.Sequence; sequence != nil {
		l.windows = &windows{l, sequence, rows.NewSubset(s, ring, ring.Domain)}
		if sequence.Ends == schema.Cross {
			l.closes = BeforeGap
		}
	} else if definition.Episodes != nil {
		l.skips = &skips{l, state.NewArray[rows.Slot](ring.Domain, ""), state.NewArray[rows.Slot](ring.Domain, "")}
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

// CountOpen returns how many streams have a row that their next will continue. It looks at every stream.
func (l *Links) CountOpen() (count int) {
	for i := range l.streams.all {
		if l.streams.all[i].tail.isOpen() {
			count++
		}
	}
	return count
}

// isLast reports whether a row is the last of an open segment.
func (l *Links) isLast(slot rows.Slot) bool {
	return l.next.At(slot) == rows.None && l.flags.At(slot)&l.closes == 0
}

// Removed implements rows.Part. It looks up the streams of only those rows that a tail may name.
func (l *Links) Removed(slots []rows.Slot, why rows.Reason) {
	if why != rows.Removed && l.windows == nil {
		for i := l.firstLast(slots); i < len(slots); i += 1 + l.firstLast(slots[i+1:]) {
			l.leaveTail(slots[i])
		}
		return
	}
	for _, slot := range slots {
		if why == rows.Removed {
			l.isolate(slot)
		}
		if l.isLast(slot) || l.windows != nil && !l.windows.starts.Has(slot) {
			l.leaveTail(slot)
		}
	}
	if l.windows != nil {
		l.windows.starts.Put(false, slots...)
	}
}

// firstLast returns the index of the first of some rows that isLast, or their number if none is.
func (l *Links) firstLast(slots []rows.Slot) int {
	next := l.next.Values()
	for i, slot := range slots {
		if next[slot] == rows.None && l.isLast(slot) {
			return i
		}
	}
	return len(slots)
}

// leaveTail takes a row that is leaving the table out of its stream's tail.
func (l *Links) leaveTail(slot rows.Slot) {
	switch t, at := l.streams.tailOf(l.stream.At(slot)); slot {
	case t.last:
		*l.streams.edit(at) = closed
	case t.waiting:
		l.streams.edit(at).waiting = l.next.At(slot)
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
			l.putGapAfter(t.last)
			*l.streams.edit(at) = closed
		}
	}
}

func (l *Links) putGapAfter(slot rows.Slot) { l.flags.Set(slot, l.flags.At(slot)|BeforeGap) }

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
		for done := 0; done < len(slots); {
			run := firstRun(slots[done:])
			l.link(run, places[done:], nil, l.step.EditRun(run))
			done += len(run)
		}
		l.streams.tidy()
	}
	l.restoreNumbers()
	return nil
}
