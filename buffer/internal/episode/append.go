package episode

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/elem"
)

// This file links new rows to their streams.
//
// It takes them in runs of neighbouring slots, and makes one pass over a run for each kind of link. A pass is a short
// loop whose cache misses overlap, and it saves all that it changes for an undo in one call. Only the first pass
// needs the rows in order, so a run may hold any mix of streams.

// runRows bounds a run, so that what one pass leaves for the next stays in the nearest caches.
const runRows = 1024

func firstRun(slots []rows.Slot) []rows.Slot { return rows.FirstRun(slots[:min(len(slots), runRows)]) }

// lists is the memory in which one pass leaves its results for the next. Each has room for a run.
type lists struct {
	tails          []savedTail
	earlier, later []rows.Slot // pairs of rows that are to be linked
}

func (l *lists) init(capacity int) {
	n := min(capacity, runRows)
	*l = lists{make([]savedTail, n), make([]rows.Slot, n), make([]rows.Slot, n)}
}

// Together returns how many of the rows that are placed in some slots can be added as one chunk.
//
// A chunk's evictions come before all its rows. That is the same as adding the rows one by one, unless one
// evicts a stream's last row, which an earlier row of the chunk might have continued. So the chunk stops there.
func (l *Links) Together(placed []rows.Slot) int {
	sure := min(max(1, l.ring.Free()), len(placed))
	return sure + l.firstLast(placed[sure:])
}

// Added implements rows.Part. It needs what ReadBatch has read.
func (l *Links) Added(in column.Batch, from int, slots []rows.Slot) {
	var numbers, positions []int64
	if l.takesPlacement() {
		numbers, positions = elem.View[int64](in[column.Step].Host), elem.View[int64](in[column.Position].Host)
	}
	for len(slots) > 0 {
		run := firstRun(slots)
		steps := l.step.EditRun(run)
		copyOrClear(steps, rest(positions, from))
		copyOrClear(l.stream.EditRun(run), rest(elem.View[int64](in[column.Stream].Host), from))
		if copy(l.flags.EditRun(run), l.batch.flags[from:]); len(numbers) > 0 {
			l.numbers.Changed(run)
		}
		l.link(run, l.batch.places[from:], rest(numbers, from), steps)
		from, slots = from+len(run), slots[len(run):]
	}
}

// rest returns a column's values from a row on. A column that a batch lacks has none.
func rest(values []int64, from int) []int64 { return values[min(from, len(values)):] }

func copyOrClear(to, from []int64) { clear(to[copy(to, from):]) }

// link adds a run of rows to the streams at some places. If they come with numbers, it puts a gap where those do not
// follow. A row that starts a segment keeps its step, and the others count on from there.
func (l *Links) link(run []rows.Slot, places []int32, numbers, steps []int64) {
	places, previous := places[:len(run)], l.previous.EditRun(run)
	l.moveTails(run[0], places, numbers, previous)
	earlier, later := l.countSteps(run[0], previous, steps)
	rows.Fill(l.next.EditRun(run), rows.None)
	l.next.Put(earlier, later)
	l.skips.link(run, earlier, later)
	l.windows.complete(run, places)
}

// moveTails makes each row of a run the last of its stream, and fills previous with the rows that they continue.
func (l *Links) moveTails(first rows.Slot, places []int32, numbers []int64, previous []rows.Slot) {
	all, closes := l.streams.all, l.closes
	flags, saved, previous := l.flags.Values()[first:][:len(places)], l.lists.tails[:len(places)], previous[:len(places)]
	for i, at := range places {
		t := &all[at].tail
		saved[i], previous[i] = savedTail{at, *t}, t.last
		if i < len(numbers) {
			if numbers[i]-1 != t.number && t.isOpen() && !l.mayRenumber(t.last, numbers[i]) {
				l.putGapAfter(t.last)
				previous[i] = rows.None
			}
			t.number = numbers[i]
		}
		if t.last = first + rows.Slot(i); flags[i]&closes != 0 {
			t.last, t.number = rows.None, 0
		}
	}
	l.streams.saved.Add(saved...)
}

// countSteps gives each row of a run that continues another the step after that one's, and lists those pairs.
func (l *Links) countSteps(first rows.Slot, previous []rows.Slot, steps []int64) (earlier, later []rows.Slot) {
	all, steps, n := l.step.Values(), steps[:len(previous)], 0
	earlier, later = l.lists.earlier[:len(previous)], l.lists.later[:len(previous)]
	for i, before := range previous {
		if before != rows.None {
			steps[i], earlier[n], later[n] = all[before]+1, before, first+rows.Slot(i)
			n++
		}
	}
	return earlier[:n], later[:n]
}
