package consumer

import (
	"math"
	"time"

	"github.com/replayring/replayring/buffer/internal/rows"
)

func (c *Consumer) lease(unit rows.Slot, lease int64, now time.Duration) {
	p := c.progress.At(unit)
	if p.lease != lease { // a renewal in time has nothing to store
		p.lease = lease
		c.progress.Set(unit, p)
	}
	c.startClock(unit, now)
	c.Review(unit)
}

func (c *Consumer) startClock(unit rows.Slot, now time.Duration) {
	c.deadlines.Set(unit, rows.Earliest(now+time.Duration(c.Definition.Lease)))
}

// IsHeldBy reports whether a lease is the last under which a unit was given out, and has been neither acked nor released.
func (c *Consumer) IsHeldBy(unit rows.Slot, lease int64) bool {
	held := c.progress.At(unit).lease
	return c.status.At(unit) != Absent && lease > 0 && max(held, -held) == lease
}

// Renew starts the time of some held units' leases again, even if they have expired.
func (c *Consumer) Renew(units []rows.Slot) {
	now := c.Now()
	for _, unit := range units {
		lease := c.progress.At(unit).lease
		c.lease(unit, max(lease, -lease), now)
	}
}

// Release takes a held unit back. A lease that has expired has counted as a failure already.
func (c *Consumer) Release(unit rows.Slot, failed bool) (exhausted bool) {
	return c.takeBack(unit, 0, failed && c.progress.At(unit).lease > 0)
}

// takeBack ends a lease, and reports whether the unit has run out of attempts.
func (c *Consumer) takeBack(unit rows.Slot, lease int64, failed bool) (exhausted bool) {
	p := c.progress.At(unit)
	if p.lease = lease; failed && p.failures < math.MaxInt32 {
		p.failures++
	}
	c.progress.Set(unit, p)
	c.Review(unit)
	return c.isExhausted(p)
}

// Deadline returns when the first lease expires.
func (c *Consumer) Deadline() (_ time.Duration, ok bool) {
	if !c.Leases() {
		return 0, false
	}
	return rows.Least[time.Duration](c.deadlines)
}

// Expire ends the lease of Deadline. It returns its unit, and whether that has run out of attempts.
func (c *Consumer) Expire() (unit rows.Slot, exhausted bool) {
	totals := c.totals.Get()
	totals.Expired = min(totals.Expired+1, rows.MostCounted)
	c.totals.Set(totals)
	unit = c.deadlines.Winner(0)
	return unit, c.takeBack(unit, -c.progress.At(unit).lease, true)
}
