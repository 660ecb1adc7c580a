package offline

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// groups makes a file's groups again in a table, under new ids in the same order.
//
// The check of the file finds them. The import then opens each shortly before its first row, and seals it after its last.
// One with fewer than min rows was open when it was exported. It stays open, since sealing it would drop its rows.
type groups struct {
	*schema.Groups
	byID  map[int64]*group // by the id in the file
	order []*group         // by that id too

	opened int // how many of order
	open   int // of those, the ones that are not sealed
	ahead  int // how many may be open before one is opened only for the very next row
}

type group struct {
	id, version int64
	first, last int // of its rows in the file
	rows        int

	rank  int   // in order
	given int64 // its id in the table
	sent  bool  // whether all its rows are there
}

// survey must get every chunk in order, and then be followed by end.
func (gs *groups) survey(chunk []tensor.Tensor, first int) error {
	versions := valuesOf[int64](chunk, "_version")
	for i, id := range valuesOf[int64](chunk, "_group") {
		var version int64
		if versions != nil {
			version = versions[i]
		}
		if gs.byID[id] == nil {
			gs.byID[id] = &group{id: id, version: version, first: first + i}
		}
		g := gs.byID[id]
		switch g.rows, g.last = g.rows+1, first+i; {
		case g.rows > gs.Size:
			return fault.Invalid.Errorf("row %d makes %d rows in group %d, and the table's groups have the size %d", g.last, g.rows, id, gs.Size)
		case version != g.version:
			return fault.Invalid.Errorf("rows %d and %d are in group %d, and have the _version %d and %d, want the same", g.first, g.last, id, g.version, version)
		}
	}
	return nil
}

func (gs *groups) end() {
	gs.order = slices.SortedFunc(maps.Values(gs.byID), func(a, b *group) int { return cmp.Compare(a.id, b.id) })
	for rank, g := range gs.order {
		g.rank = rank
	}
}

func (gs *groups) isShort(g *group) bool { return g.rows < *gs.Min }

// short counts the groups that stay open.
func (gs *groups) short() (count int) {
	for _, g := range gs.order {
		if gs.isShort(g) {
			count++
		}
	}
	return count
}

// mostOpen returns how many groups the order of the rows needs to be open at once.
func (gs *groups) mostOpen() (most int) {
	var ends []int
	for _, g := range gs.order {
		if !gs.isShort(g) {
			ends = append(ends, g.last)
		}
	}
	slices.Sort(ends)
	for _, g := range gs.order { // at its first row, it and all before it have been opened
		sealed, _ := slices.BinarySearch(ends, g.first)
		most = max(most, g.rank+1-sealed)
	}
	return most
}

// admit opens the groups of as many of some rows as it may, and returns the table's _group for those rows, at least one.
func (gs *groups) admit(ctx context.Context, to target, ids []int64) (given []int64, err error) {
	wanted, rows := max(gs.opened, gs.byID[ids[0]].rank+1), 0
	for limit := max(wanted, gs.opened+gs.ahead-gs.open); rows < len(ids) && gs.byID[ids[rows]].rank < limit; rows++ {
		wanted = max(wanted, gs.byID[ids[rows]].rank+1)
	}
	for gs.opened < wanted {
		next := gs.order[gs.opened:wanted]
		if other := slices.IndexFunc(next, func(g *group) bool { return g.version != next[0].version }); other >= 0 {
			next = next[:other]
		}
		reply, err := to.server.Open(ctx, to.table, len(next), next[0].version, to.epoch, to.timeout)
		if err != nil {
			return nil, err
		}
		for i, id := range valuesOf[int64](reply.Tensors, "_group") {
			next[i].given = id
		}
		gs.opened, gs.open = gs.opened+len(next), gs.open+len(next)
	}
	for _, id := range ids[:rows] {
		given = append(given, gs.byID[id].given)
	}
	return given, nil
}

// settle follows the append of some rows, which got these ids. It seals the groups that end among them and are not full.
func (gs *groups) settle(ctx context.Context, to target, first int, groupIDs, rowIDs []int64) (err error) {
	var partial []int64
	for i, id := range groupIDs {
		g := gs.byID[id]
		if rowIDs[i] < 0 {
			return fault.Conflict.Errorf("the file's group %d timed out or was dropped before its row %d came, so table %q refused that row", id, first+i, to.table)
		}
		if g.sent = g.last == first+i; g.sent && !gs.isShort(g) {
			if gs.open--; g.rows < gs.Size {
				partial = append(partial, g.given)
			}
		}
	}
	if partial != nil {
		_, err = to.server.Seal(ctx, to.table, partial, to.epoch, to.timeout)
	}
	return err
}

// abandon follows a failure. It ends the groups that the import has opened and not filled, as their timeout would.
// With no timeout they would count against max_open for ever. It returns the error with what it did.
func (gs *groups) abandon(ctx context.Context, to target, failure error) error {
	var unfilled []int64
	for _, g := range gs.order[:gs.opened] {
		if !g.sent {
			unfilled = append(unfilled, g.given)
		}
	}
	if unfilled == nil {
		return failure
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
	defer cancel()
	if _, err := to.server.Seal(ctx, to.table, unfilled, to.epoch); err != nil {
		return fmt.Errorf("%w; %d groups that it had not filled may still be open", failure, len(unfilled))
	}
	return fmt.Errorf("%w; %d groups that it had not filled were ended, which drops those with fewer than %d rows", failure, len(unfilled), *gs.Min)
}
