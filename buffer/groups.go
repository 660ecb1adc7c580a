package buffer

import (
	"fmt"
	"math"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// This file has the steps that the ops on groups share.

// needGroups refuses something on a table that has no groups.
func (c *Call) needGroups(what string) error {
	if c.table.groups == nil {
		return fault.Invalid.Errorf(`%s needs a table with "groups"`, what)
	}
	return nil
}

// findGroups returns the slot of each _group of the inputs, or None where the table does not have it.
func (c *Call) findGroups() ([]group.Slot, error) {
	ids, timeline := elem.View[int64](c.In[column.Group].Host), uint64(math.MaxUint64)
	if c.Timeline != nil {
		timeline = c.table.timelines.numberOf(*c.Timeline)
	}
	slots, err := device.Scratch[group.Slot](c.work, len(ids))
	for i := range slots {
		slots[i] = c.table.groups.Find(ids[i], timeline)
	}
	return slots, err
}

// eachGroup gives as _found which groups of the inputs match, and then calls do once for each of those.
func (c *Call) eachGroup(matches func(group.Slot) bool, do func(group.Slot) error) error {
	if err := c.readInputs(); err != nil {
		return err
	}
	slots, err := c.findGroups()
	if err != nil {
		return err
	}
	if err := c.allocate(device.Span{}); err != nil {
		return err
	}
	for i, g := range slots {
		if g != rows.None && !matches(g) {
			slots[i] = rows.None
		}
	}
	c.fillHeld(column.Found, slots)
	for _, g := range slots {
		if g != rows.None && matches(g) { // it may repeat
			if err := do(g); err != nil {
				return err
			}
		}
	}
	return nil
}

// groupRoom returns how many more groups can be opened now.
func (t *Table) groupRoom() int { return t.roomBeside(t.groups.Counts()) }

func (t *Table) roomBeside(counts group.Counts) int {
	if t.definition.Groups.MaxOpen != nil {
		return t.definition.MostOpen() - counts.Live
	}
	return t.definition.MostOpen() - counts.Open
}

// admitGroups returns fault.NotReady unless there is room for n more live groups of the call's version.
func (c *Call) admitGroups(n int) error {
	t := c.table
	need := n + t.roomBeside(t.groups.CommittedCounts()) - t.groupRoom() // with those that its transaction has opened already
	switch version, floor := int64(max(c.Params.groupVersion, 0)), t.groups.Floor(); {
	case version < floor:
		return t.wrap(fault.Aborted.Errorf("version %d is stale: groups below version %d have expired; use newer weights, or clear the table", version, floor))
	case n == 0 || n <= t.groupRoom():
		return nil
	case max(n, need) > t.definition.MostOpen():
		return t.wrap(fault.Invalid.Errorf("%d groups can never be opened at once: the limit is %d, which groups.max_open sets", max(n, need), t.definition.MostOpen()))
	}
	return c.holdBack(limiter.Request{Side: limiter.Opening, N: need}, blockage{need: need, eager: c.followsChange}, t.openLack(n))
}

// openLack says why n groups cannot be opened.
func (t *Table) openLack(n int) string {
	counts := t.groups.Counts()
	if t.definition.Groups.MaxOpen == nil {
		return fmt.Sprintf("opening %s would pass the limit of %d open ones, which a larger groups.max_open raises; %s; a groups.timeout ends those of dead workers",
			counted(n, "group"), t.definition.MostOpen(), t.openClause())
	}
	clauses := []string{fmt.Sprintf("opening %s would pass max_open: %d of %d are live", counted(n, "group"), counts.Live, t.definition.MostOpen())}
	if counts.Open > 0 {
		clauses = append(clauses, t.openClause())
	}
	for _, c := range t.holding {
		if c.Unfinished() > 0 {
			clauses = append(clauses, fmt.Sprintf("consumer %q has yet to finish %s", c.Name, counted(c.Unfinished(), t.unitName(c))))
			clauses = append(clauses, t.pendingClauses(c)...)
		}
	}
	return strings.Join(clauses, "; ")
}

// openGroups opens n groups of the call's version, which admitGroups has let in.
func (c *Call) openGroups(n int) ([]group.Slot, error) {
	t := c.table
	if err := c.work.Charge(n * t.groups.Domain.UndoBytes()); err != nil || n == 0 {
		return nil, err
	}
	slots, err := device.Scratch[group.Slot](c.work, n)
	if err != nil {
		return nil, err
	}
	t.timelines.advance()
	for i := range slots {
		slots[i] = t.groups.Open(int64(max(c.Params.groupVersion, 0)), t.timelines.number())
	}
	if t.groups.ID(slots[n-1]) >= largestCount {
		return nil, t.wrap(fault.Conflict.Errorf("it cannot count groups beyond %d", int64(largestCount)))
	}
	for _, consumer := range t.readiness.byGroup {
		consumer.Added(slots)
	}
	return slots, nil
}
