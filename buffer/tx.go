package buffer

import (
	"cmp"
	"errors"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Access is what a transaction may do to a resource.
type Access uint8

// The kinds of access, weakest first.
const (
	Read  Access = iota
	Draws        // sample: shared, unless the table is a queue or has a rate limit
	Write
)

// Locks is a set of resources in the order of locking. The zero value is empty.
type Locks []claim

type claim struct {
	Resource
	access Access
}

// With returns the set with at least that access to r. It may change l's memory.
func (l Locks) With(r Resource, access Access) Locks {
	i, found := slices.BinarySearchFunc(l, r.base().serial, func(c claim, serial uint64) int {
		return cmp.Compare(c.base().serial, serial)
	})
	if !found {
		return slices.Insert(l, i, claim{r, access})
	}
	l[i].access = max(l[i].access, access)
	return l
}

// Tx is a transaction: Begin, any operations, then Prepare and Commit or else Rollback, and End.
// After an operation or Prepare has failed, only Rollback is left. A Tx can be used again after End.
//
// Results are scratch memory of Work, and later operations never change them. They are complete after
// Work.Wait, which may follow End: a device runs what the next transaction queues after what this one did.
// Inputs must stay as they are until End, and those on a GPU until that Wait.
type Tx struct {
	Work      *device.Work
	Journaled bool    // whether Prepare returns the changes
	Waiter    *Waiter // nil if the transaction will not wait

	held     []heldLock
	lent     map[uint64]bool // the starts of the variables' own memory that Value has given
	draws    []drawCount
	appended int
	blocked  blockage
	columns  []device.Column // of the next gather
}

type heldLock struct {
	Resource
	exclusive bool
}

type drawCount struct {
	table *Table
	n     int
	age   uint32 // of one of them
}

// Begin takes the locks. End must follow even if it fails, which it does if a resource is closed.
func (tx *Tx) Begin(locks Locks) error {
	tx.appended, tx.blocked = 0, blockage{}
	for _, c := range locks {
		r, exclusive := c.base(), c.access == Write
		if !exclusive {
			r.lock.RLock()
			if t, ok := c.Resource.(*Table); ok && c.access == Draws && t.paced() {
				r.lock.RUnlock()
				exclusive = true
			}
		}
		if exclusive {
			r.lock.Lock()
		}
		tx.held = append(tx.held, heldLock{c.Resource, exclusive})
		if r.closed {
			return fault.NotFound.Errorf("%s has been deleted", r.label)
		}
	}
	return nil
}

// MayChange reports whether the transaction holds a lock that lets it change state.
func (tx *Tx) MayChange() bool {
	return slices.ContainsFunc(tx.held, func(h heldLock) bool { return h.exclusive })
}

// Appended returns the rows appended since Begin.
func (tx *Tx) Appended() int { return tx.appended }

// changed yields the resources that the transaction has changed.
func (tx *Tx) changed(yield func(Resource) bool) {
	for _, h := range tx.held {
		if h.exclusive && h.base().changed && !yield(h.Resource) {
			return
		}
	}
}

// Prepare does all that can still fail. If the transaction is journaled, it returns the changes, which are
// valid until Commit or Rollback. If it is not, and Prepare succeeds, only Commit is left.
func (tx *Tx) Prepare() (changes []effect.Change, err error) {
	for r := range tx.changed {
		if v, ok := r.(*Variable); ok {
			if err := tx.store(v); err != nil {
				return nil, err
			}
		}
		if tx.Journaled {
			counters := r.counters(tx)
			if overcounted(counters) {
				return nil, r.base().errorf(fault.Conflict, "it cannot count beyond %d", int64(largestCount))
			}
			changes = append(changes, effect.Change{Epoch: r.Epoch(), Counters: counters, Writes: r.base().writes.logged})
		}
	}
	if err := tx.prepareWrites(); err != nil || len(changes) == 0 {
		return nil, err
	}
	return changes, tx.Work.AwaitDownloads()
}

// Commit makes a prepared transaction's changes final, and wakes those who wait for them.
func (tx *Tx) Commit() {
	for _, d := range tx.draws {
		d.table.sampled.Add(int64(d.n))
		d.table.ages.add(d.age)
	}
	for r := range tx.changed {
		r.base().writes.commit(tx.Work)
		r.commit()
		r.base().changed = false
		r.base().waiting.wake()
	}
}

// Rollback undoes the transaction. If it fails, a device has refused, and its rows are in doubt.
func (tx *Tx) Rollback() error {
	var failed error
	for r := range tx.changed {
		failed = errors.Join(failed, r.base().writes.undo(tx.Work))
		r.undo()
		r.base().changed = false
	}
	return failed
}

// End releases the locks.
func (tx *Tx) End() {
	for _, h := range tx.held {
		if h.exclusive {
			h.base().lock.Unlock()
		} else {
			h.base().lock.RUnlock()
		}
	}
	clear(tx.held)
	clear(tx.lent)
	clear(tx.draws)
	clear(tx.columns[:cap(tx.columns)])
	tx.held, tx.draws, tx.columns = tx.held[:0], tx.draws[:0], tx.columns[:0]
}
