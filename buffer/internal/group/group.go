// Package group keeps a table's groups: which there are, which rows each has, and whether it is open.
//
// A group lies in a slot of a domain of its own. The table decides what becomes of the groups that have changed,
// since that depends on its consumers, and since only it can take rows out.
package group

import (
	"slices"
	"time"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/schema"
)

// Slot is a group's place, which a later group reuses.
type Slot = int32

// record is what is stored of a group. A free slot's is zero.
type record struct {
	holder   int64 // its id plus 1
	version  int64
	timeline uint64 // the number of the table's timeline on which it was opened
	sealed   int64  // 0 or 1
}

// counters is what is stored of all groups.
type counters struct {
	next    int64 // id
	cursor  int64 // the slot from which to look for a free one
	floor   int64 // versions below it have expired
	dropped int64
}

// Counts are the groups that a table has now.
type Counts struct {
	Open, Sealed, Live int
	Viable             int // those that are open, and would be sealed and not dropped at their timeout
}

// Groups is the part that keeps groups. It is the rows.Values of _group.
type Groups struct {
	// Domain is the groups' slots, over which consumers declare their arrays.
	Domain *state.Domain

	definition *schema.Groups
	index      rows.Index
	now        func() time.Duration
	records    *state.Array[record]
	counters   *state.Cell[counters]
	ids        *state.Array[int64] // by row

	// These are not stored.
	slots    map[int64]Slot // by id
	moves    *state.Saved[move]
	members  *state.Array[members]
	links    *state.Array[link] // by row
	counts   *state.Value[Counts]
	opened   *rows.Tournament // the open groups, by when they were opened
	versions *rows.Tournament
	changed  []Slot                 // since TakeChanged; they may repeat
	noting   *state.Saved[struct{}] // empties changed at an undo
}

// move is where a group lay, or None.
type move struct {
	id   int64
	slot Slot
}

// New declares the groups of a table.
func New(s *state.Set, rowSlots *state.Domain, index rows.Index, definition *schema.Table, now func() time.Duration) *Groups {
	g := &Groups{definition: definition.Groups, index: index, now: now, slots: map[int64]Slot{}}
	// Beside the open groups, there is room for a table of sealed ones, and for the batch that overwrites those.
	slots := definition.MostOpen() + 2*(definition.Capacity / *definition.Groups.Min)
	g.Domain = state.NewDomain(s, slots, func() (first, count int) { return 0, int(min(g.counters.Get().next, int64(slots))) })
	g.records, g.members = state.NewArray[record](g.Domain, "_groups"), state.NewArray[members](g.Domain, "")
	g.ids, g.links = state.NewArray[int64](rowSlots, "_group"), state.NewArray[link](rowSlots, "")
	g.counters, g.counts = state.NewCell[counters](s, "_group_counts"), state.NewValue(s, Counts{})
	g.opened, g.versions = rows.NewTournament(s, g.Domain), rows.NewTournament(s, g.Domain)
	g.moves, g.noting = state.NewSaved(s, g.move, func() {}), state.NewSaved(s, func(struct{}) { g.changed = nil }, func() {})
	return g
}

// Find returns the slot of the group with an id, or None. It leaves out those opened on a timeline with a higher number.
func (g *Groups) Find(id int64, timeline uint64) Slot {
	if slot, ok := g.slots[id]; ok && g.records.At(slot).timeline <= timeline {
		return slot
	}
	return rows.None
}

// Has reports whether a slot holds a group.
func (g *Groups) Has(slot Slot) bool { return g.records.At(slot).holder != 0 }

// ID returns a group's id.
func (g *Groups) ID(slot Slot) int64 { return g.records.At(slot).holder - 1 }

// IsSealed reports whether a slot holds a sealed group.
func (g *Groups) IsSealed(slot Slot) bool { return g.records.At(slot).sealed != 0 }

// IsLive reports whether a group is open, or has not been found finished by SetLive.
func (g *Groups) IsLive(slot Slot) bool { return g.members.At(slot).live }

// Counts returns how many groups there are of each kind.
func (g *Groups) Counts() Counts { return g.counts.Get() }

// CommittedCounts returns the Counts from before the transaction.
func (g *Groups) CommittedCounts() Counts { return g.counts.Committed() }

// Dropped returns how many groups have been counted as dropped.
func (g *Groups) Dropped() int64 { return g.counters.Get().dropped }

// Floor returns the version below which groups have expired.
func (g *Groups) Floor() int64 { return g.counters.Get().floor }

// Oldest returns the open group that was opened first, and when. It returns None if none is open.
func (g *Groups) Oldest() (Slot, time.Duration) {
	if opened, ok := rows.Least[time.Duration](g.opened); ok {
		return g.opened.Winner(0), opened
	}
	return rows.None, 0
}

// AllOpen yields the open groups.
func (g *Groups) AllOpen(yield func(Slot) bool) { g.opened.All(yield) }

// Stale returns a group whose version is below the floor, or None.
func (g *Groups) Stale() Slot {
	if version, ok := rows.Least[int64](g.versions); ok && version < g.Floor() {
		return g.versions.Winner(0)
	}
	return rows.None
}

// SetFloor changes the version below which groups have expired. The table must drop those that are Stale.
func (g *Groups) SetFloor(version int64) {
	c := g.counters.Get()
	c.floor = version
	g.counters.Set(c)
}

// Open makes an empty group with the next id, for which there must be room.
func (g *Groups) Open(version int64, timeline uint64) Slot {
	c := g.counters.Get()
	slot := g.takeFree(&c)
	g.records.Set(slot, record{holder: c.next + 1, version: version, timeline: timeline})
	c.next++
	g.counters.Set(c)
	g.enter(slot)
	return slot
}

// takeFree moves the cursor past the next slot that is free, and returns that.
func (g *Groups) takeFree(c *counters) Slot {
	for {
		slot := Slot(c.cursor)
		if c.cursor = (c.cursor + 1) % int64(g.Domain.Len()); !g.Has(slot) {
			return slot
		}
	}
}

// enter begins all that is not stored of a group, as if it were live and had no rows.
func (g *Groups) enter(slot Slot) {
	r := g.records.At(slot)
	g.moves.Add(move{r.holder - 1, rows.None})
	g.move(move{r.holder - 1, slot})
	g.members.Set(slot, members{first: rows.None, last: rows.None, live: true})
	if g.versions.Set(slot, rows.Earliest(r.version)); r.sealed == 0 {
		g.opened.Set(slot, rows.Earliest(g.now()))
	}
	g.count(slot, 1)
}

func (g *Groups) move(m move) {
	if m.slot == rows.None {
		delete(g.slots, m.id)
	} else {
		g.slots[m.id] = m.slot
	}
}

// count adds a group to the counts, or with -1 takes it out.
func (g *Groups) count(slot Slot, change int) {
	counts := g.counts.Get()
	g.tally(&counts, slot, change)
	g.counts.Set(counts)
}

func (g *Groups) tally(counts *Counts, slot Slot, change int) {
	if g.IsLive(slot) {
		counts.Live += change
	}
	if g.IsSealed(slot) {
		counts.Sealed += change
	} else if counts.Open += change; !g.IsShort(slot) {
		counts.Viable += change
	}
}

// IsShort reports whether a group has fewer rows than min.
func (g *Groups) IsShort(slot Slot) bool { return g.Len(slot) < *g.definition.Min }

// edit changes a group's members, and keeps the counts.
func (g *Groups) edit(slot Slot, m members) {
	g.count(slot, -1)
	g.members.Set(slot, m)
	g.count(slot, 1)
}

// Seal ends a group, if it is open. The table must drop it if it IsShort.
func (g *Groups) Seal(slot Slot) {
	if r := g.records.At(slot); r.sealed == 0 {
		g.count(slot, -1)
		r.sealed = 1
		g.records.Set(slot, r)
		g.count(slot, 1)
		g.opened.Set(slot, rows.Rank{})
		g.Changed(slot)
	}
}

// SetLive says whether any consumer that holds has yet to finish a sealed group.
func (g *Groups) SetLive(slot Slot, live bool) {
	if m := g.members.At(slot); m.live != live {
		m.live = live
		g.edit(slot, m)
	}
}

// Delete frees the slot of a group whose rows have gone.
func (g *Groups) Delete(slot Slot, counted bool) {
	g.leave(slot)
	if g.records.Set(slot, record{}); counted {
		c := g.counters.Get()
		c.dropped = min(c.dropped+1, rows.MostCounted)
		g.counters.Set(c)
	}
}

// leave undoes enter.
func (g *Groups) leave(slot Slot) {
	g.count(slot, -1)
	g.moves.Add(move{g.ID(slot), slot})
	g.move(move{g.ID(slot), rows.None})
	g.opened.Set(slot, rows.Rank{})
	g.versions.Set(slot, rows.Rank{})
}

// Clear forgets every group and the floor. Ids go on. It goes with the index's Clear, and Rebuild must follow.
func (g *Groups) Clear() {
	for _, slot := range slices.Collect(g.versions.All) {
		g.Delete(slot, false)
	}
	g.SetFloor(0)
}

// Changed notes that something has happened to a group or to one of its rows. Only sealed groups need the table's attention.
func (g *Groups) Changed(slot Slot) {
	if n := len(g.changed); g.IsSealed(slot) && (n == 0 || g.changed[n-1] != slot) {
		if n == 0 {
			g.noting.Add(struct{}{})
		}
		g.changed = append(g.changed, slot)
	}
}

// TakeChanged returns the slots that Changed has noted, each once, and forgets them. Some may hold no sealed group any more.
func (g *Groups) TakeChanged() []Slot {
	changed := g.changed
	g.changed = nil
	slices.Sort(changed)
	return slices.Compact(changed)
}
