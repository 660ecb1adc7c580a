package consumer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file carries a consumer over from one table to a copy, in which its definition may differ, or through a checkpoint.

// CopyProgress gives a unit the passes and failures of a unit of an original, and perhaps its lease. Review must follow.
func (c *Consumer) CopyProgress(original *Consumer, from, unit rows.Slot, withLease bool) {
	p := original.progress.At(from)
	// Only a failure may use up a unit's last attempt, since that is when a consumer that holds has it removed and counted.
	if isSkipped := original.isExhausted(p) && !*c.Definition.Hold; c.Leases() && !isSkipped {
		p.failures = min(p.failures, int32(*c.Definition.Attempts-1))
	}
	if !withLease || !c.Leases() {
		p.lease = 0
	}
	if p != c.progress.At(unit) {
		c.progress.Set(unit, p)
	}
}

// TakeOver follows the last CopyProgress. It takes an original's totals, and starts each lease's time again.
func (c *Consumer) TakeOver(original *Consumer) {
	if c.totals.Set(original.Totals()); !c.Leases() {
		return
	}
	now := c.Now()
	for _, unit := range slices.Collect(c.deadlines.All) {
		c.startClock(unit, now)
	}
}

// VoidLeases ends every lease at no cost, even those that have expired, and returns their units.
func (c *Consumer) VoidLeases() (units []rows.Slot) {
	for unit, p := range c.progress.Values() {
		if p.lease != 0 && c.Status(rows.Slot(unit)) != Absent {
			c.takeBack(rows.Slot(unit), 0, false)
			units = append(units, rows.Slot(unit))
		}
	}
	return units
}
