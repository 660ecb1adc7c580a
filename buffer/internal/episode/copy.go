package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file carries streams over from one table to a copy, whose episodes and windows may be defined differently.

// FlagsColumn is the stored column that changes when a gap is put after a row.
const FlagsColumn = "_marks"

// CopyFlags follows ReadBatch, for a batch of the rows in some slots of the original. It gives them the gaps that they
// have there. Where their episodes end has been read anew from their fields.
func (l *Links) CopyFlags(original *Links, slots []rows.Slot) {
	kept := BeforeGap
	if l.takesPlacement() {
		kept |= Numbered
	}
	var before [1]rows.Slot
	for i, slot := range slots {
		l.batch.flags[i] |= original.flags.At(slot) & kept
		// The gap before a row may be newer than the copy of the row that it follows.
		if last := l.streams.all[l.batch.places[i]].tail.last; last != rows.None && original.before(slot) == rows.None {
			original.ring.Slots([]rows.ID{l.ring.ID(last)}, before[:])
			l.CopyGaps(original, before[:], []rows.Slot{last})
		}
	}
}

// CopyGaps puts a gap after each of some rows that has one in the original, where it lies in the slot beside it in from.
func (l *Links) CopyGaps(original *Links, from, slots []rows.Slot) {
	for i, slot := range slots {
		switch next := l.next.At(slot); {
		case original.flags.At(from[i])&^l.flags.At(slot)&BeforeGap == 0:
		case next != rows.None:
			l.split(slot, next)
		case l.isLast(slot):
			l.Cut([]int64{l.stream.At(slot)}, false)
		default:
			l.putGapAfter(slot)
		}
	}
}

// SeparateBatch follows ReadBatch, and puts a gap after each of the batch's rows.
func (l *Links) SeparateBatch() {
	for i := range l.batch.flags {
		l.batch.flags[i] |= BeforeGap
	}
}

// Resegment comes just before a row is copied from an original whose segments end at other places.
// It returns the step that the row is to have if it starts a segment here.
func (l *Links) Resegment(original *Links, slot rows.Slot) (step int64) {
	stream, step := original.Place(slot)
	oldest, _ := l.ring.Bounds()
	switch before := original.before(slot); {
	case before == rows.None && step > 0: // the first rows of its segment are missing, so it continues none
		l.Cut([]int64{stream}, false)
	case before != rows.None && original.ring.ID(before) >= oldest: // only the end of an episode can part it from that row
		return 0
	}
	return step
}

// unknownNumber is a _step that no other follows.
const unknownNumber = -2

// CopyNumbers gives each open stream the _step that it has reached in the original, all of whose rows have been copied.
func (l *Links) CopyNumbers(original *Links) {
	if !l.takesPlacement() {
		return
	}
	for at, s := range l.streams.all {
		if !s.tail.isOpen() {
			continue
		}
		number := int64(unknownNumber) // the original has forgotten it at the end of an episode
		if t, _ := original.streams.tailOf(s.id); t.isOpen() {
			number = t.number
		}
		l.streams.edit(int32(at)).number = number
		l.numbers.Changed([]rows.Slot{s.tail.last})
	}
}

// TakeOver makes a follower go on from where that of the original is. Their tables' episodes must be defined alike.
func (f *Follower) TakeOver(original *Follower) {
	f.latest, f.Whole, f.Missed = original.latest, original.Whole, original.Missed
	to, from := f.streams, original.streams
	for _, s := range from.all {
		at := to.place(s.id, 0)
		to.all[at].progress = s.progress
	}
	if to.suspectUntil = to.arrivals.Get() + from.suspectUntil - from.arrivals.Get(); from.forgotten != nil {
		to.forgotten = new(*from.forgotten)
	}
}
