package group

import (
	"errors"
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
)

// Rebuild implements rows.Keeper. Each open group's time starts again, and every sealed one counts as changed.
func (g *Groups) Rebuild() error {
	for id, slot := range g.slots {
		g.moves.Add(move{id, slot})
		g.opened.Set(slot, rows.Rank{})
		g.versions.Set(slot, rows.Rank{})
	}
	clear(g.slots)
	g.counts.Set(Counts{})
	c, slots := g.counters.Get(), int64(g.Domain.Len())
	if min(c.next, c.cursor, c.floor, c.dropped) < 0 || max(c.next, c.dropped) > rows.MostCounted || c.cursor >= slots || c.cursor > c.next {
		return fault.Malformed.Errorf("the groups have the counters %v, and %d slots", c, slots)
	}
	for slot, r := range g.records.Values() {
		if r == (record{}) {
			continue
		}
		if _, repeats := g.slots[r.holder-1]; repeats || r.holder < 1 || r.holder > c.next || int64(slot) >= c.next || r.version < c.floor || r.sealed>>1 != 0 {
			return fault.Malformed.Errorf("slot %d has the group %v, and the next id is %d", slot, r, c.next)
		}
		g.enter(Slot(slot))
		g.Changed(Slot(slot))
	}
	for some := range rows.Chunks(g.index) {
		for _, row := range some {
			slot, known := g.slots[g.ids.At(row)]
			if !known {
				return fault.Malformed.Errorf("row %d is in group %d, which does not exist", g.index.ID(row), g.ids.At(row))
			}
			g.join(slot, row)
		}
	}
	return g.checkSizes()
}

// checkSizes checks what keeps the groups within their slots.
func (g *Groups) checkSizes() error {
	for id, slot := range g.slots {
		if g.IsSealed(slot) && g.IsShort(slot) || !g.IsSealed(slot) && g.Len(slot) >= g.definition.Size {
			return fault.Malformed.Errorf("group %d has %d rows, and sealed is %v", id, g.Len(slot), g.IsSealed(slot))
		}
	}
	return nil
}

// Check implements rows.Keeper.
func (g *Groups) Check() error {
	want := map[int64][]rows.Slot{}
	for _, row := range rows.Range(g.index, 0, make([]rows.Slot, g.index.Len())) {
		if want[g.ids.At(row)] = append(want[g.ids.At(row)], row); g.ID(g.Of(row)) != g.ids.At(row) {
			return fmt.Errorf("row %d of group %d is linked to group %d", g.index.ID(row), g.ids.At(row), g.ID(g.Of(row)))
		}
	}
	var counts Counts
	for slot := range g.versions.All {
		id, got := g.ID(slot), slices.Collect(g.Rows(slot))
		isTimed := g.opened.Rank(slot) != rows.Rank{}
		if g.slots[id] != slot || !slices.Equal(got, want[id]) || len(got) != g.Len(slot) || isTimed == g.IsSealed(slot) {
			return fmt.Errorf("group %d in slot %d lists the rows %v, want %v", id, slot, got, want[id])
		}
		g.tally(&counts, slot, 1)
	}
	if counts != g.Counts() || counts.Open+counts.Sealed != len(g.slots) || g.Stale() != rows.None {
		return fmt.Errorf("%d groups are counted as %v, want %v, and none below version %d", len(g.slots), g.Counts(), counts, g.Floor())
	}
	return errors.Join(g.checkSizes(), g.opened.Check(), g.versions.Check())
}
