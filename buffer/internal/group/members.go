package group

import (
	"iter"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/elem"
)

// This file keeps each group's list of rows.

// members is a group's list of rows, in the order of their ids.
type members struct {
	first, last rows.Slot
	count       int32
	live        bool
	overwritten bool // it was sealed, and the last row that it lost made way for a newer one
}

// link is a row's place in its group's list.
type link struct {
	group          Slot
	previous, next rows.Slot
}

// Of returns the group of a row.
func (g *Groups) Of(row rows.Slot) Slot { return g.links.At(row).group }

// IsOverwritten reports whether a sealed group's latest loss was a row that made way for a newer one.
func (g *Groups) IsOverwritten(slot Slot) bool { return g.members.At(slot).overwritten }

// Len returns how many rows a group has.
func (g *Groups) Len(slot Slot) int { return int(g.members.At(slot).count) }

// Rows yields a group's rows in the order of their ids.
func (g *Groups) Rows(slot Slot) iter.Seq[rows.Slot] {
	return func(yield func(rows.Slot) bool) {
		for row := g.members.At(slot).first; row != rows.None && yield(row); {
			row = g.links.At(row).next
		}
	}
}

// CanSpare reports whether a row's group would still have min rows without it and the older ones.
func (g *Groups) CanSpare(row rows.Slot) bool {
	left := g.Len(g.Of(row))
	for ; row != rows.None; row = g.links.At(row).previous { // few, since the oldest rows go first
		left--
	}
	return left >= *g.definition.Min
}

// Added implements rows.Part. The batch's _group must name open groups that have room. One that is full is sealed.
func (g *Groups) Added(in column.Batch, from int, slots []rows.Slot) {
	ids := elem.View[int64](in[column.Group].Host)[from:]
	g.ids.Put(slots, ids)
	for i, row := range slots {
		slot := g.slots[ids[i]]
		if g.join(slot, row); g.Len(slot) >= g.definition.Size {
			g.Seal(slot)
		}
	}
}

func (g *Groups) join(slot Slot, row rows.Slot) {
	m := g.members.At(slot)
	g.links.Set(row, link{slot, m.last, rows.None})
	g.connect(&m, m.last, row)
	m.last, m.count = row, m.count+1
	g.edit(slot, m)
}

// connect makes one row of a group follow another. None stands for either end of the list.
func (g *Groups) connect(m *members, earlier, later rows.Slot) {
	if earlier == rows.None {
		m.first = later
	} else {
		l := g.links.At(earlier)
		l.next = later
		g.links.Set(earlier, l)
	}
	if later == rows.None {
		m.last = earlier
	} else {
		l := g.links.At(later)
		l.previous = earlier
		g.links.Set(later, l)
	}
}

// Removed implements rows.Part.
func (g *Groups) Removed(slots []rows.Slot, why rows.Reason) {
	for _, row := range slots {
		l := g.links.At(row)
		m := g.members.At(l.group)
		g.connect(&m, l.previous, l.next)
		m.count, m.overwritten = m.count-1, why != rows.Removed && g.IsSealed(l.group)
		g.edit(l.group, m)
		g.Changed(l.group)
	}
}

// Get implements rows.Values.
func (g *Groups) Get(slots []rows.Slot, into []byte) { rows.Get(g.ids, slots, elem.View[int64](into)) }

// Versions returns the rows.Values of _version.
func (g *Groups) Versions() rows.Values { return versions{g} }

type versions struct{ groups *Groups }

func (v versions) Get(slots []rows.Slot, into []byte) {
	values := elem.View[int64](into)
	for i := range values {
		if values[i] = 0; slots[i] != rows.None {
			values[i] = v.groups.records.At(v.groups.Of(slots[i])).version
		}
	}
}
