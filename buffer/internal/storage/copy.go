package storage

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// This file carries frames over from one table to a copy.
//
// A group that the original has too, in a ring that is no larger, keeps its frames as they are shared there. Comparing
// them again could find fewer repeats, and so cost rows. Any other group is given whole stacks, as in an append.

// counterpart returns the original's group that has the same fields and the same frames, or nil.
func (g *group) counterpart(original *Storage) *group {
	if original.Frames == nil {
		return nil
	}
	for _, other := range original.Frames.groups {
		sameName := func(own, its int) bool { return g.columns.All[own].Name == other.columns.All[its].Name }
		if other.layout == g.layout && slices.EqualFunc(g.fields, other.fields, sameName) {
			return other
		}
	}
	return nil
}

// source returns the original's group whose frames g takes as they are, or nil.
func (g *group) source(original *Storage) *group {
	if other := g.counterpart(original); other != nil && other.capacity <= g.capacity {
		return other
	}
	return nil
}

// TakesFrames reports whether a field is copied from an original as its frames, and so need not be read whole.
func (st *Storage) TakesFrames(original *Storage, field int) bool {
	return st.Frames != nil && st.groups[field] != nil && st.groups[field].source(original) != nil
}

// MatchCopied is Match for a batch of the rows in some slots of an original, which must be locked until the Sharer's Write.
// Each row that this table holds must be one of the original's.
func (f *Frames) MatchCopied(work *device.Work, in column.Batch, original *Storage, slots []rows.Slot, streams Streams) (_ Sharer, err error) {
	all := make(sharers, len(f.groups))
	for i, g := range f.groups {
		all[i].overflow = g.overflow
		if source := g.source(original); source != nil {
			all[i].Sharer = &copied{batch: batch{group: g}, source: source, slots: slots}
		} else if all[i].Sharer, err = g.match(work, in, len(slots), streams); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// copied is the Sharer of rows whose frames keep their numbers: how many frames the original stored before each.
type copied struct {
	batch
	source   *group
	slots    []rows.Slot // of the rows, in the original
	from, to []int32     // the slots of the frames that this ring still lacks, there and here
}

// Place displaces nothing, since the ring has room for all the frames that the original has.
func (c *copied) Place(row int, slot rows.Slot) (displaced rows.ID) {
	own, id := c.edit(slot)
	oldest, _ := c.source.ring.Bounds()
	stored := c.source.stored.Get()
	for i, frame := range c.source.of(c.slots[row]) {
		number := stored - 1 - c.source.ageAfter(stored, frame)
		own[i] = int32(number % int64(c.capacity))
		// The original has not overwritten the frames of any row from its oldest on, so a slot that one of those uses has this frame.
		if c.until.At(own[i]) <= oldest {
			c.from, c.to = append(c.from, frame), append(c.to, own[i])
		}
		c.until.Set(own[i], id+1)
	}
	return 0
}

func (c *copied) Write(tx *state.Tx) error {
	if c.stored.Set(c.source.stored.Get()); len(c.from) == 0 {
		return nil
	}
	frames, err := tx.Work.Alloc(c.source.frames.Span().GPU, len(c.from)*c.width)
	if err != nil {
		return err
	}
	if err := tx.Work.Gather([]device.Column{c.source.frames.With(c.from, frames)}); err != nil {
		return err
	}
	return c.frames.Write(tx, c.to, frames)
}

// CheckKeptAll returns fault.Conflict if a ring has pushed out rows that were copied from an original.
// Only the table's own capacity may cost a copy rows. It must follow the Sharer's Write, which counts the frames.
func (f *Frames) CheckKeptAll(original *Storage) error {
	for _, g := range f.groups {
		if o := g.overflow; o.record.Get().rows > 0 {
			enough := o.enough()
			if other := g.counterpart(original); other != nil { // a ring as large as that one takes its frames as they are
				enough = min(enough, other.capacity)
			}
			return fault.Conflict.Errorf(`the ring of %s would have a capacity of %d, in which only about %d of the rows fit; in "frames", give it one of %d`,
				o.name, o.capacity, o.record.Get().span, enough)
		}
	}
	return nil
}
