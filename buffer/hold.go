package buffer

import (
	"errors"
	"fmt"
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
)

// This file keeps appends from pushing out rows that must stay: those that a holding consumer has yet to finish, an open group's, and a queue's.
//
// Which rows a batch displaces is known only as it goes in. So the append is tried, stops at the first such row, and is undone.
// Only then is the wait explained, from the table as it was committed.

// holdsRows reports whether an append may find a row that must stay. A queue with no side ring has a gate for that.
func (t *Table) holdsRows() bool {
	return len(t.holding) > 0 || t.groups != nil || t.consumes && t.storage.HasSideRings()
}

// heldRow is the error of an insert that would push out a row which must stay.
type heldRow struct {
	id rows.ID
	// own says that the transaction itself has added the row or completed its window, so no wait would help.
	own bool
}

func (h *heldRow) Error() string { return fmt.Sprintf("row %d is held", h.id) }

// heldAppend is an append that a row has held.
type heldAppend struct {
	row   rows.ID
	steps []int // by axis
}

// checkFits refuses a batch that would push out its own rows, where rows may have to stay.
func (t *Table) checkFits(in Batch, n int) error {
	if !t.holdsRows() && !t.consumes {
		return nil
	}
	if s := t.definition.Sequence; s != nil && n+s.Length-1 > t.definition.Capacity {
		return fault.Invalid.Errorf("%d rows can never fit beside the %d that their first window may need, at a capacity of %d; append fewer at a time",
			n, s.Length-1, t.definition.Capacity)
	}
	if n > t.definition.Capacity {
		return fault.Invalid.Errorf("%d rows can never fit a capacity of %d, and none may be lost; append fewer at a time", n, t.definition.Capacity)
	}
	for _, axis := range t.storage.Axes {
		if steps := stepsIn(in, axis); steps > axis.Capacity {
			return fault.Invalid.Errorf("%d steps can never fit the axis %q, of capacity %d, and no row may be lost; append fewer at a time", steps, axis.Name, axis.Capacity)
		}
	}
	return nil
}

// makeWay drops the oldest rows for an append whose first id is firstNew, unless one must stay.
func (t *Table) makeWay(slots []rows.Slot, why rows.Reason, firstNew rows.ID) error {
	for i := 0; t.holdsRows() && i < len(slots); i++ {
		if err := t.checkMayGo(slots[i], firstNew); err != nil {
			return err
		}
	}
	t.drop(slots, why)
	return nil
}

// makeWayBelow is makeWay for the rows with lower ids than one.
func (t *Table) makeWayBelow(id, firstNew rows.ID) error {
	for slots := t.ring.Older(id); len(slots) > 0; slots = t.ring.Older(id) {
		if err := t.makeWay(slots, rows.Evicted, firstNew); err != nil {
			return err
		}
	}
	return nil
}

func (t *Table) checkMayGo(row rows.Slot, firstNew rows.ID) error {
	// An open group that lost a row would never be full, so it must time out first.
	if !t.consumes && !t.isInOpenGroup(row) && t.holderOf(row) == nil {
		return nil
	}
	last := row
	if t.definition.Sequence != nil {
		for last = range t.links.Window(row) { //nolint:revive // only the last is wanted
		}
		// A stream that others have outrun loses its window, as it would if its last row came a moment later.
		if t.index.ID(last) >= firstNew && int(firstNew-t.index.ID(row)) >= t.definition.Sequence.Length {
			return nil
		}
	}
	return &heldRow{t.index.ID(row), t.index.ID(last) >= t.ring.CommittedNext()}
}

func (t *Table) isInOpenGroup(row rows.Slot) bool {
	return t.groups != nil && !t.groups.IsSealed(t.groups.Of(row))
}

// holderOf returns a consumer for which a row must stay, or nil.
func (t *Table) holderOf(row rows.Slot) *consumer.Consumer {
	for _, c := range t.holding {
		if t.isUnfinished(c, row) {
			return c
		}
	}
	if t.groups == nil {
		return nil
	}
	if g := t.groups.Of(row); t.groups.IsSealed(g) && t.groups.IsLive(g) && !t.groups.CanSpare(row) {
		return t.holderOfGroup(g) // without this row the group would be dropped
	}
	return nil
}

// isUnfinished reports whether a consumer has yet to finish a row, the window that it starts, or its group.
func (t *Table) isUnfinished(c *consumer.Consumer, row rows.Slot) bool {
	return !c.IsDone(t.unitOf(c, row)) && (isByGroup(c) || c.Status(row) != consumer.Absent)
}

// skipsLine reports whether an append may pass those that rows hold. They may be waiting for a consume that its transaction has made,
// or for the groups that it fills.
func (c *Call) skipsLine() bool {
	return c.isOffline() || !c.table.blocksWriters() && (c.followsChange || c.In.Has(column.Group))
}

// noteHold returns the error of an append whose insert has failed. If a row has held it, Explain completes that.
func (c *Call) noteHold(err error, in Batch, request limiter.Request) error {
	t := c.table
	held, ok := errors.AsType[*heldRow](err)
	switch {
	case !ok:
		return err
	case held.own:
		return t.wrap(fault.Invalid.Errorf("these rows can never fit: they would push out row %d, which the same request has brought or made a window of; append fewer at a time", held.id))
	}
	c.tx.hold = &heldAppend{row: held.id}
	for _, axis := range t.storage.Axes {
		c.tx.hold.steps = append(c.tx.hold.steps, stepsIn(in, axis))
	}
	return c.holdBack(request, blockage{eager: c.skipsLine()}, fmt.Sprintf("the append would push out row %d", held.id))
}

// Explain completes the fault.NotReady of a transaction that has been rolled back, and still has its locks.
// It returns fault.Conflict if the wait could never end. If it returns a group, that must time out, and the transaction be tried again.
func (tx *Tx) Explain(err error) (_ Overdue, explained error) {
	t, request := tx.holdup.table, tx.holdup.request
	switch {
	case tx.blocked.line == nil:
	case tx.hold != nil:
		return tx.explainHold(t, err)
	case request.Side == limiter.Opening && tx.Waiter != nil:
		if conflict := t.openConflict(request.N, tx.Waiter); conflict != nil {
			return Overdue{}, t.wrap(conflict)
		}
	}
	return Overdue{}, err
}

func (tx *Tx) explainHold(t *Table, err error) (Overdue, error) {
	row := t.ring.Slot(tx.hold.row)
	if t.isInOpenGroup(row) {
		return Overdue{t, t.groups.ID(t.groups.Of(row))}, err
	}
	why := t.holdReason(row) + t.fullRings(row, tx.holdup.request.N, tx.hold.steps, 0, budget{})
	if ahead := t.waiting.ahead(tx.Waiter, limiter.Appending); ahead > 0 {
		return Overdue{}, fmt.Errorf("%w, %s; %s", err, why, behindOthers(ahead))
	}
	if err = fmt.Errorf("%w, %s", err, why); tx.Waiter == nil {
		return Overdue{}, err
	}
	if !t.waiting.mayPass(tx.Waiter, t.commits) {
		if conflict := tx.holdConflict(t, row); conflict != nil {
			return Overdue{}, t.wrap(conflict)
		}
	}
	t.waiting.sayWhy(fmt.Sprintf("the first would push out row %d, %s", tx.hold.row, why))
	return Overdue{}, err
}

// holdReason says for whom a row must stay, and what it lacks.
func (t *Table) holdReason(row rows.Slot) string {
	c := t.holderOf(row)
	if c == nil {
		return "which has yet to be delivered"
	}
	reason := fmt.Sprintf("which consumer %q has not finished", c.Name)
	if !t.isUnfinished(c, row) {
		return fmt.Sprintf("whose group consumer %q has not finished", c.Name)
	}
	switch unit := t.unitOf(c, row); c.Status(unit) {
	case consumer.Leased:
		return reason + ": it is leased"
	case consumer.Lacking:
		needs := t.lateSet(c.Definition.Needs)
		lacked := t.lacks(row, needs)
		if lacked != 0 {
			return reason + ": it lacks " + t.lackedFields(lacked, "and")
		}
		for other := range t.groups.Rows(unit) {
			lacked |= t.lacks(other, needs)
		}
		return reason + ": its group lacks " + t.lackedFields(lacked, "and")
	}
	return reason + ": it is available, and waits to be consumed"
}

// fullRings names the side rings that keep a batch from fitting behind a row. Each gets a clause, after a semicolon.
// If more rows than those must fit, it gives the capacity that they would need, or that a budget would.
func (t *Table) fullRings(row rows.Slot, n int, steps []int, more int, bound budget) (clauses string) {
	_, next := t.index.Bounds()
	rowsNow := int(next-t.index.ID(row)) + n
	for i, axis := range t.storage.Axes {
		switch used := axis.UsedFrom(row) + steps[i]; {
		case used <= axis.Capacity:
		case more == 0:
			clauses += fmt.Sprintf("; the ring of ragged.%s is full", axis.Name)
		default:
			enough := math.Ceil(float64(used) * float64(rowsNow+more-1) / float64(rowsNow))
			if bound.axis == axis.Name {
				enough = min(enough, float64(used)+float64(bound.steps))
			}
			clauses += fmt.Sprintf("; at these lengths ragged.%s needs a capacity of about %.0f, not %d", axis.Name, enough, axis.Capacity)
		}
	}
	if clauses == "" && rowsNow <= t.definition.Capacity && t.storage.Frames != nil {
		return "; a ring of frames is full, and needs a larger capacity"
	}
	return clauses
}
