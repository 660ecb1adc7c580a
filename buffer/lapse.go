package buffer

import (
	"math"
	"time"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file ends the leases and the open groups whose time is up. That is a transaction of its own, so a replay needs no clock.

// never is a time that does not come.
const never time.Duration = math.MaxInt64

// lapsesPerRun bounds the leases, groups and rows of one transaction, and so the time for which it holds the lock.
// If more are due, the alarm is set for the past.
const lapsesPerRun = 4096

// setAlarm tells the table's home when a lease or a group is next due.
func (t *Table) setAlarm() {
	at := t.groupDeadline()
	for _, c := range t.consumers {
		if deadline, ok := c.Deadline(); ok {
			at = min(at, deadline)
		}
	}
	if at != never {
		t.home.Alarm(at)
	}
}

func (t *Table) groupDeadline() time.Duration {
	if t.groups == nil || t.definition.Groups.Timeout == 0 || t.groups.Counts().Open == 0 {
		return never
	}
	_, opened := t.groups.Oldest()
	return opened + time.Duration(t.definition.Groups.Timeout)
}

// Lapse ends the leases and the open groups that are due, and sets the alarm for the next.
func (tx *Tx) Lapse(t *Table) error {
	now, budget := t.home.Now(), lapsesPerRun
	for ; budget > 0 && t.groupDeadline() <= now; budget-- {
		oldest, _ := t.groups.Oldest()
		t.groups.Seal(oldest)
		budget -= t.groups.Len(oldest)
	}
	for _, c := range t.consumers {
		for deadline, ok := c.Deadline(); budget > 0 && ok && deadline <= now; deadline, ok = c.Deadline() {
			held := t.index.Len()
			if unit, exhausted := c.Expire(); exhausted {
				if err := tx.dropExhausted(t, c, unit); err != nil {
					return err
				}
			}
			budget -= 1 + held - t.index.Len()
		}
	}
	if !t.state.Changed() { // or else the commit does
		t.setAlarm()
	}
	return tx.endChange(t)
}

// Overdue is an open group with a row that holds an append. It times out at once.
type Overdue struct {
	Table *Table // nil if there is none
	group int64
}

// TimeOut ends an overdue group, if it is still open.
func (tx *Tx) TimeOut(o Overdue) error {
	if g := o.Table.groups.Find(o.group, math.MaxUint64); g != rows.None {
		o.Table.groups.Seal(g)
	}
	return tx.endChange(o.Table)
}

// endChange follows whatever may have changed a table, and readies it for the next read.
func (tx *Tx) endChange(t *Table) (err error) {
	if t.state.Changed() {
		err = tx.settleGroups(t)
		t.state.Refresh()
	}
	return err
}
