package consumer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file carries a consumer over from one table to a copy, in which its definition may differ.

// CopyProgress gives a unit the passes, failures and lease of a unit of an original. Review must follow.
func (c *Consumer) CopyProgress(original *Consumer, from, unit rows.Slot) {
	p := original.progress.At(from)
	// Only a failure may use up a unit's last attempt, since that is when a consumer that holds has it removed and counted.
	if isSkipped := original.isExhausted(p) && !*c.Definition.Hold; c.Leases() && !isSkipped {
		p.failures = min(p.failures, int32(*c.Definition.Attempts-1))
	}
	if !c.Leases() {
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
