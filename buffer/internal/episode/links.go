// Package episode links each row to its neighbours in its stream, and follows those links for windows,
// n-step returns and futures.
//
// Links never leave a segment: the rows of one stream between two gaps or, unless windows cross them,
// two ends of episodes. Only each row's stream, step, number and flags are stored. The links follow from those.
package episode

import (
	"maps"
	"slices"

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
	// tails has the streams whose next row will continue a held one, so the capacity bounds its size.
	tails *state.Map[int64, tail]

	numbers *numbers // nil without episodes
	skips   *skips   // nil unless samples may look ahead
	windows *windows // nil unless draws are windows
	ends    ends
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

// tail is the end of a segment that is still open.
type tail struct {
	last    rows.Slot
	waiting rows.Slot // the oldest row whose window is not yet complete, or None
}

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
		tails:    state.NewMap[int64, tail](s),
		ends:     ends{columns: [2]int{columns.WithRole(column.Terminated), columns.WithRole(column.Truncated)}},
	}
	if definition.Episodes != nil {
		l.numbers = newNumbers(s, definition.Capacity)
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

// Flags returns how a row ends.
func (l *Links) Flags(slot rows.Slot) Flags { return l.flags.At(slot) }

// Last returns the row that a stream's next row will continue, or None.
func (l *Links) Last(stream int64) rows.Slot {
	if t, open := l.tails.Entries()[stream]; open {
		return t.last
	}
	return rows.None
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

// Added implements rows.Part. It needs the flags that ReadEnds has read. Without _stream, all rows are in stream 0.
func (l *Links) Added(in column.Batch, from int, slots []rows.Slot) {
	given, streams, flags, steps := elem.View[int64](in[column.Stream].Host), l.stream.Edit(slots), l.flags.Edit(slots), l.step.Edit(slots)
	for i, slot := range slots {
		if streams[slot], flags[slot], steps[slot] = 0, l.ends.flags[from+i], 0; given != nil {
			streams[slot] = given[from+i]
		}
	}
	if l.numbers != nil {
		l.place(in, from, slots, flags, steps)
	}
	l.link(slots, steps)
}

// link adds rows to their streams. A row that starts a segment keeps its step, and the others count on from there.
func (l *Links) link(slots []rows.Slot, steps []int64) {
	streams, flags, next, previous := l.stream.Values(), l.flags.Values(), l.next.Edit(slots), l.previous.Edit(slots)
	l.skips.reset(slots)
	var t, was tail
	var open, wasOpen bool
	for i, slot := range slots {
		// Neighbours are often of one stream, and then the map is used only before and after them.
		stream := streams[slot]
		if i == 0 || stream != streams[slots[i-1]] {
			t, open = l.tails.Entries()[stream]
			was, wasOpen = t, open
		}
		if flags[slot]&Numbered != 0 && open && !l.follows(t.last, slot) {
			l.flags.Set(t.last, flags[t.last]|BeforeGap)
			open = false
		}
		if next[slot], previous[slot] = rows.None, rows.None; open {
			steps[slot], previous[slot] = steps[t.last]+1, t.last
			l.next.Set(t.last, slot)
			l.skips.link(t.last, slot)
		} else {
			t.waiting = rows.None
		}
		t.last, open = slot, flags[slot]&l.closes == 0
		l.windows.complete(&t)
		switch {
		case i+1 < len(slots) && stream == streams[slots[i+1]]:
		case open && wasOpen:
			l.tails.Replace(stream, was, t)
		case open:
			l.tails.Put(stream, t)
		case wasOpen:
			l.tails.Delete(stream)
		}
	}
}

// Removed implements rows.Part.
func (l *Links) Removed(slots []rows.Slot, why rows.Reason) {
	for _, slot := range slots {
		if why == rows.Removed {
			l.split(slot)
		}
		if l.windows != nil {
			l.windows.starts.Put(slot, false)
		} else if l.next.At(slot) != rows.None {
			continue // no tail can name it
		}
		stream := l.stream.At(slot)
		switch t, open := l.tails.Entries()[stream]; {
		case open && t.last == slot:
			l.tails.Delete(stream)
		case open && t.waiting == slot:
			l.tails.Put(stream, tail{t.last, l.next.At(slot)})
		}
	}
}

// Cut puts a gap after the last row of some streams, or of all: their next rows will start new segments.
func (l *Links) Cut(streams []int64, all bool) {
	if all {
		streams = l.OpenStreams()
	}
	for _, stream := range streams {
		l.cut(stream)
	}
}

// CutBelow is Cut for those of some streams, which may repeat, whose last row has a lower id.
func (l *Links) CutBelow(id rows.ID, streams []int64) {
	for i, stream := range streams {
		if i > 0 && stream == streams[i-1] {
			continue
		}
		if last := l.Last(stream); last != rows.None && l.ring.ID(last) < id {
			l.cut(stream)
		}
	}
}

func (l *Links) cut(stream int64) {
	if last := l.Last(stream); last != rows.None {
		l.flags.Set(last, l.flags.At(last)|BeforeGap)
		l.tails.Delete(stream)
	}
}

// OpenStreams returns the streams whose next row would continue a held one, in no order.
func (l *Links) OpenStreams() []int64 { return slices.Collect(maps.Keys(l.tails.Entries())) }

// Rebuild implements rows.Keeper.
func (l *Links) Rebuild() error {
	l.tails.Clear()
	if l.windows != nil {
		l.windows.starts.Clear()
	}
	for slots := range rows.Chunks(l.ring) {
		for _, slot := range slots {
			if step, id := l.step.At(slot), l.ring.ID(slot); uint64(step) > schema.MaxPosition+uint64(id) {
				return fault.Malformed.Errorf("row %d is at step %d of its stream", id, step)
			}
			if l.flags.At(slot)&Numbered != 0 {
				if l.numbers == nil {
					return fault.Malformed.Errorf("row %d has a _step, and the table has no episodes", l.ring.ID(slot))
				}
				l.numbers.inUse.Set(true)
			}
		}
		l.link(slots, l.step.Edit(slots))
	}
	return nil
}
