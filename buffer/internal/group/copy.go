package group

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file carries groups over from one table to a copy, which has its rows already and has told this part of none.

// TakeOver gives a part with no groups the next id, the floor and the counts of an original.
// It returns the original's groups in the order of their ids. Adopt must follow for each that is to be kept.
func (g *Groups) TakeOver(original *Groups) []Slot {
	c := original.counters.Get()
	if !g.keepsSlots(original) {
		c.cursor = 0
	}
	g.counters.Set(c)
	return slices.SortedFunc(original.versions.All, func(a, b Slot) int { return cmp.Compare(original.ID(a), original.ID(b)) })
}

// keepsSlots reports whether groups lie where they did in an original. A random order depends on that, and a seed must give the same batch.
func (g *Groups) keepsSlots(original *Groups) bool { return g.Domain.Len() >= original.Domain.Len() }

// IsFull reports whether every slot holds a group.
func (g *Groups) IsFull() bool { return len(g.slots) == g.Domain.Len() }

// Adopt adds a group of an original, for which there must be room, with the slots that its rows have here. Those that it lacks count as overwritten.
// It is sealed if it is full. latest is the number of this table's timeline, which a group's own cannot be above.
func (g *Groups) Adopt(original *Groups, from Slot, members []rows.Slot, latest uint64) Slot {
	r, slot := original.records.At(from), from
	if !g.keepsSlots(original) {
		c := g.counters.Get()
		slot = g.takeFree(&c)
		g.counters.Set(c)
	}
	r.timeline = min(r.timeline, latest)
	g.records.Set(slot, r)
	g.enter(slot)
	for _, row := range members {
		g.ids.Set(row, g.ID(slot))
		g.join(slot, row)
	}
	m := g.members.At(slot)
	m.overwritten = g.IsSealed(slot) && len(members) < original.Len(from)
	if g.members.Set(slot, m); len(members) >= g.definition.Size {
		g.Seal(slot)
	}
	g.Changed(slot)
	return slot
}
