package buffer

import (
	"fmt"
	"maps"
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// This file finds the appends and opens that wait for a consume, while that consume waits for them. They fail, and the consume goes on waiting.
// It looks only at open groups and at units that waiting consumes have found too few, so it does not scan the table.

// stall is what the waiting consumes of a table lack if no more rows come.
type stall struct {
	*Table
	wants   map[*consumer.Consumer][]blockage
	stuck   map[*consumer.Consumer]shortfall          // those of which no waiting consume can go on
	blocked map[*consumer.Consumer]map[rows.Slot]bool // see blockedUnits
}

// shortfall is the waiting consume of a consumer that lacks least, and how many units that is.
type shortfall struct {
	blockage
	missing int
}

// findStall works out which consumers are stuck. One may be so only because another is, which would have written its late fields.
func (t *Table) findStall(except *Waiter) stall {
	s := stall{t, t.waiting.consumes(except), map[*consumer.Consumer]shortfall{}, map[*consumer.Consumer]map[rows.Slot]bool{}}
	for found := true; found; {
		found = false
		for _, c := range t.consumers {
			if blocked := s.blockedUnits(c); len(blocked) > len(s.blocked[c]) {
				s.blocked[c], found = blocked, true
			}
			if len(s.wants[c]) > 0 && !s.isStuck(c) {
				if least := s.shortfallOf(c); least.missing > 0 {
					s.stuck[c], found = least, true
				}
			}
		}
	}
	return s
}

func (s stall) isStuck(c *consumer.Consumer) bool { return s.stuck[c].missing > 0 }

// firstStuck returns a stuck consumer. There is one if any unit is blocked.
func (s stall) firstStuck() *consumer.Consumer {
	return s.consumers[slices.IndexFunc(s.consumers, s.isStuck)]
}

// hasLeasesOut reports whether any of a consumer's leases may yet be acked by a request that is not itself waiting for that consumer.
func (s stall) hasLeasesOut(c *consumer.Consumer) bool {
	out := c.Count(consumer.Leased)
	for _, want := range s.wants[c] {
		out -= want.acked
	}
	return out > 0
}

// shortfallOf says what a consumer's waiting consumes would lack after all that can still happen without an append.
func (s stall) shortfallOf(c *consumer.Consumer) shortfall {
	coming := c.Unfinished() - len(s.blocked[c])
	if isByGroup(c) && s.definition.Groups.Timeout > 0 {
		coming += s.groups.Counts().Viable
	}
	for _, want := range s.wants[c] {
		// An eager one has yet to say what it needs now. A budget may be filled by any unit that it has not seen.
		if want.eager && want.commits != s.commits || want.budget.axis != "" && coming > c.Count(consumer.Available) {
			return shortfall{}
		}
	}
	least := slices.MinFunc(s.wants[c], func(a, b blockage) int { return a.need - b.need })
	return shortfall{least, least.need - coming}
}

// blockedUnits returns a consumer's units that lack a field which only stuck consumers would write.
func (s stall) blockedUnits(c *consumer.Consumer) map[rows.Slot]bool {
	blocked := map[rows.Slot]bool{}
	for _, writer := range s.consumers {
		// One that neither leases nor holds only looks on.
		if writer == c || !s.isStuck(writer) || c.Count(consumer.Lacking) == 0 || !writer.Leases() && !*writer.Definition.Hold {
			continue
		}
		units := slices.AppendSeq(slices.Collect(writer.AllAvailable), maps.Keys(s.blocked[writer]))
		if isByGroup(writer) {
			units = slices.AppendSeq(units, s.groups.AllOpen)
		}
		for _, unit := range units {
			for row := range s.rowsOfUnit(writer, unit) {
				if own := s.unitOf(c, row); c.Status(own) == consumer.Lacking && s.mayWrite(writer, c, row) && !s.hasOtherWriter(c, row) {
					blocked[own] = true
				}
			}
		}
	}
	return blocked
}

// mayWrite reports whether a row lacks a field that one consumer needs, and that another gets the row without.
func (s stall) mayWrite(writer, c *consumer.Consumer, row rows.Slot) bool {
	return s.lacks(row, s.lateSet(c.Definition.Needs)&^s.lateSet(writer.Definition.Needs)) != 0
}

// hasOtherWriter reports whether a consumer that can go on may yet give a row a field that c needs.
func (s stall) hasOtherWriter(c *consumer.Consumer, row rows.Slot) bool {
	return slices.ContainsFunc(s.consumers, func(other *consumer.Consumer) bool {
		status := other.Status(s.unitOf(other, row))
		willSeal := isByGroup(other) && status == consumer.Absent && s.definition.Groups.Timeout > 0 && !s.groups.IsShort(s.groups.Of(row))
		return s.mayWrite(other, c, row) && (status == consumer.Leased || (status == consumer.Available || willSeal) && !s.isStuck(other))
	})
}

// stuckOn returns a stuck consumer without which a row cannot be finished, or nil.
func (s stall) stuckOn(row rows.Slot) *consumer.Consumer {
	needed := []rows.Slot{row}
	if s.groups != nil && !s.groups.CanSpare(row) { // the group cannot lose it until all are finished
		needed = slices.Collect(s.groups.Rows(s.groups.Of(row)))
	}
	for _, c := range s.holding {
		for _, row := range needed {
			switch unit := s.unitOf(c, row); {
			case !s.isUnfinished(c, row) || c.Status(unit) == consumer.Leased && s.hasLeasesOut(c):
			case s.isStuck(c):
				return c
			case s.blocked[c][unit]:
				return s.firstStuck()
			}
		}
	}
	return nil
}

// holdConflict returns fault.Conflict if the row that holds an append can go only after a consume or a sample that waits for that append.
func (tx *Tx) holdConflict(t *Table, row rows.Slot) error {
	n, rival, more := tx.holdup.request.N, "", 0 // more rows must fit before the last batch that the rival needs
	var stuck shortfall
	if t.consumes {
		need := t.waiting.rival(tx.Waiter)
		rival, more = fmt.Sprintf("a waiting sample of %d", need), need-t.index.Len()
	} else {
		s := t.findStall(tx.Waiter)
		if c := s.stuckOn(row); c != nil {
			stuck = s.stuck[c]
			rival, more = t.describe(stuck), (stuck.missing-1)*t.rowsPerUnit(c)+t.rowsOfLastUnit(c)
		}
	}
	if more <= 0 {
		return nil
	}
	_, next := t.index.Bounds()
	advice := t.fullRings(row, n, tx.hold.steps, more, stuck.budget)
	if enough := int(next-t.index.ID(row)) + more - 1 + n; enough > t.definition.Capacity {
		advice = fmt.Sprintf("; these batch sizes need a capacity of %d, not %d", enough, t.definition.Capacity) + advice
	}
	if c := stuck.consumer; c != nil && c.Definition.Order != schema.Oldest {
		advice += fmt.Sprintf("; but in the order %q an old row may be left over at any capacity, which at_least=1 avoids", c.Definition.Order)
	}
	return fault.Conflict.Errorf("an append of %s and %s block each other at row %d%s", counted(n, "row"), rival, t.index.ID(row), advice)
}

func (t *Table) describe(s shortfall) string {
	return fmt.Sprintf("a waiting consume of %s by consumer %q", counted(s.need, t.unitName(s.consumer)), s.consumer.Name)
}

// rowsPerUnit returns how many more rows each further unit of a consumer takes, and rowsOfLastUnit how many one takes alone.
func (t *Table) rowsPerUnit(c *consumer.Consumer) int {
	if c.Definition.Stride != nil {
		return *c.Definition.Stride
	}
	return t.rowsOfLastUnit(c)
}

func (t *Table) rowsOfLastUnit(c *consumer.Consumer) int {
	switch {
	case isByGroup(c):
		return t.definition.Groups.Size
	case t.definition.Sequence != nil:
		return max(t.definition.Sequence.Length, *c.Definition.Stride)
	}
	return 1
}

// openConflict returns fault.Conflict if room for n groups can come only after consumes that wait for more groups.
func (t *Table) openConflict(n int, waiter *Waiter) error {
	counts := t.groups.Counts()
	if counts.Open > 0 || n <= t.groupRoom() || t.waiting.canOpen(t.groupRoom(), waiter) {
		return nil
	}
	s, rival := t.findStall(waiter), (*consumer.Consumer)(nil)
	for _, c := range t.holding {
		switch {
		case s.hasLeasesOut(c):
			return nil
		case c.Unfinished() == 0:
		case s.isStuck(c):
			rival = c
		case len(s.blocked[c]) < c.Unfinished():
			return nil
		case rival == nil:
			rival = s.firstStuck()
		}
	}
	if rival == nil {
		return nil
	}
	size := t.definition.Groups.Size
	more := (s.stuck[rival].missing*t.rowsPerUnit(rival) + size - 1) / size
	return fault.Conflict.Errorf("opening %s and %s block each other at %d live groups: these sizes need a max_open of %d, not %d",
		counted(n, "group"), t.describe(s.stuck[rival]), counts.Live, counts.Live+more-1+n, t.definition.MostOpen())
}
