package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// This file takes rows and groups out of the middle of a table, and counts why.

// Dropped counts the rows that a table has ever dropped, by reason. It is stored.
type Dropped struct {
	Attempts   int64 `json:"attempts"`
	Incomplete int64 `json:"incomplete"`
	Stale      int64 `json:"stale"`
	Removed    int64 `json:"removed"`
}

func (d Dropped) check() error {
	if counts := []int64{d.Attempts, d.Incomplete, d.Stale, d.Removed}; slices.Min(counts) < 0 || slices.Max(counts) > largestCount {
		return fault.Malformed.Errorf("the counts of dropped rows are %v", counts)
	}
	return nil
}

// dropReason is one of those counts.
type dropReason uint8

const (
	noLoss dropReason = iota // is not counted
	outOfAttempts
	incomplete
	stale
	removed
)

// plus returns the counts with n more rows for a reason.
func (d Dropped) plus(n int, why dropReason) Dropped {
	count := [...]*int64{outOfAttempts: &d.Attempts, incomplete: &d.Incomplete, stale: &d.Stale, removed: &d.Removed}[why]
	*count = min(*count+int64(n), largestCount)
	return d
}

// removeRows takes out different rows, which are given oldest first.
func (tx *Tx) removeRows(t *Table, slots []rows.Slot, why dropReason) error {
	if len(slots) == 0 {
		return nil
	}
	if err := tx.Work.Charge(len(slots) * t.slots.UndoBytes()); err != nil {
		return err
	}
	if err := tx.followRemoval(t, slots); err != nil {
		return err
	}
	if t.drop(slots, rows.Removed); why != noLoss {
		t.dropped.Set(t.dropped.Get().plus(len(slots), why))
	}
	return nil
}

// dropGroup takes out a group and its rows. One that is spent is not counted itself, whatever its rows are.
func (tx *Tx) dropGroup(t *Table, g group.Slot, why dropReason) error {
	slots, err := device.Scratch[rows.Slot](tx.Work, t.groups.Len(g))
	if err != nil {
		return err
	}
	counted := why != noLoss && !t.isSpent(g)
	if err := tx.removeRows(t, slices.AppendSeq(slots[:0], t.groups.Rows(g)), why); err != nil {
		return err
	}
	t.groups.Delete(g, counted)
	for _, c := range t.readiness.byGroup {
		c.Removed(g)
	}
	return nil
}

// isSpent reports whether some consumers hold, and all of them have finished a group.
func (t *Table) isSpent(g group.Slot) bool { return len(t.holding) > 0 && !t.groups.IsLive(g) }

// unlessSpent returns why, or noLoss for a group that is spent.
func (t *Table) unlessSpent(g group.Slot, why dropReason) dropReason {
	if t.isSpent(g) {
		return noLoss
	}
	return why
}

// dropExhausted takes out a unit that has run out of a consumer's attempts, unless the consumer only skips it.
func (tx *Tx) dropExhausted(t *Table, c *consumer.Consumer, unit rows.Slot) error {
	switch {
	case !*c.Definition.Hold:
		return nil
	case isByGroup(c):
		return tx.dropGroup(t, unit, outOfAttempts)
	}
	return tx.removeRows(t, []rows.Slot{unit}, outOfAttempts)
}

// settleGroups ends each change of a table. It drops the sealed groups that are short of rows, and reviews the others that have changed.
func (tx *Tx) settleGroups(t *Table) (err error) {
	if t.groups == nil {
		return nil
	}
	for _, g := range t.groups.TakeChanged() {
		switch {
		case err != nil || !t.groups.IsSealed(g):
		case !t.groups.IsShort(g):
			t.readiness.reviewGroup(g)
		case t.groups.IsOverwritten(g):
			err = tx.dropGroup(t, g, noLoss)
		default:
			err = tx.dropGroup(t, g, t.unlessSpent(g, incomplete))
		}
	}
	t.groups.TakeChanged() // the groups that have just gone
	return err
}
