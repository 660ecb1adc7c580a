package buffer

import (
	"cmp"
	"errors"
	"slices"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Access is what a transaction may do to a resource.
type Access uint8

// The kinds of access, weakest first.
const (
	Read  Access = iota
	Draws        // shared, unless draws change the table, as they do in a queue and under a rate limit
	Write
)

// Locks is a set of resources in the order of their creation. Locking in that order cannot deadlock.
// The zero value is empty.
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
	state.Tx
	Waiter *Waiter // nil if the transaction will not wait
	// Deferrable says that the appends from here on could as well be left to a later transaction.
	Deferrable bool
	// BeforeAppend, unless nil, sees the _stream and any _step of rows that a table with episodes is about to take.
	// It may put gaps in their streams. End resets it.
	BeforeAppend func(streams, steps []int64)

	held         []heldLock
	changed      []*state.Set // from Prepare on
	draws        []drawCount
	admitted     []*Table // those that serve waiters in turn, and have let this transaction go
	assigned     []*Variable
	appended     int
	refused      int
	unrepeatable bool
	hold         *heldAppend
	blocked      blockage
	starved      *resource // the table that refused its draws, if any
	news         news
	holdup       Holdup
	debts        []<-chan struct{} // see AwaitCopiers
}

type heldLock struct {
	*resource
	exclusive bool
}

func (h heldLock) isChanged() bool { return h.exclusive && h.state.Changed() }

// drawCount is a transaction's draws from one table. They are counted apart from the table's state,
// because most samples hold only a shared lock.
type drawCount struct {
	table *Table
	n     int
	age   int64 // of one of them
}

// Begin takes the locks. End must follow even if it fails, which it does if a resource is closed.
func (tx *Tx) Begin(locks Locks) error {
	tx.appended, tx.unrepeatable, tx.blocked, tx.starved, tx.Deferrable = 0, false, blockage{}, nil, false
	tx.debts, tx.hold, tx.holdup, tx.refused = nil, nil, Holdup{}, 0
	for _, c := range locks {
		r, exclusive := c.base(), c.access == Write
		if !exclusive {
			r.lock.RLock() // a table can be given a rate limit at any time, so ask under the lock
			if exclusive = c.access == Draws && c.blocksWriters(); exclusive {
				r.lock.RUnlock()
			}
		}
		if exclusive {
			if r.lock.Lock(); r.frozen.Load() != nil {
				r.awaitThaw()
			}
		}
		tx.held = append(tx.held, heldLock{r, exclusive})
		if err := r.checkOpen(); err != nil {
			return err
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

// Refused returns the rows that their groups have refused since Begin. Appended does not count them.
func (tx *Tx) Refused() int { return tx.refused }

// Unrepeatable reports whether the results since Begin say what no later request could: rows that were taken from a queue or
// given out with no lease, new groups, or which rows, groups and leases were accepted.
func (tx *Tx) Unrepeatable() bool { return tx.unrepeatable }

// Prepare does all that can still fail. If the transaction is journaled, it returns the changes, which are
// valid until Commit or Rollback. If it is not, and Prepare succeeds, only Commit is left.
func (tx *Tx) Prepare() (changes []effect.Change, err error) {
	for _, v := range tx.assigned {
		if err := v.write(&tx.Tx); err != nil {
			return nil, err
		}
	}
	for _, h := range tx.held {
		if !h.isChanged() {
			continue
		}
		if tx.changed = append(tx.changed, h.state); tx.Journaled {
			change, err := tx.changeOf(h.resource)
			if err != nil {
				return nil, err
			}
			changes = append(changes, change)
		}
	}
	if err := state.Land(&tx.Tx, tx.changed); err != nil || len(changes) == 0 && !tx.news.downloading {
		return nil, err
	}
	return changes, tx.Work.AwaitDownloads()
}

func (tx *Tx) changeOf(r *resource) (effect.Change, error) {
	change, err := r.state.Prepare(&tx.Tx)
	if err != nil {
		return change, err
	}
	for _, d := range tx.draws {
		if d.table.base() == r {
			change.Counters[effect.Draws] = min(change.Counters[effect.Draws]+uint64(d.n), largestCount)
		}
	}
	if change.Epoch = r.Epoch(); overcounted(change.Counters) {
		return change, r.wrap(fault.Conflict.Errorf("it cannot count beyond %d", int64(largestCount)))
	}
	return change, nil
}

// Commit makes a prepared transaction's changes final, and wakes those who wait for them.
func (tx *Tx) Commit() {
	tx.news.publish() // first, since a variable that lent the rewards may be about to change
	tx.Waiter.served()
	for _, d := range tx.draws {
		d.table.sampled.Add(int64(d.n))
		d.table.ages.add(d.age)
	}
	for _, h := range tx.held {
		if h.isChanged() {
			h.state.Commit(&tx.Tx)
			h.commits, h.demand = h.commits+1, demand{}
			h.timelines.publish()
			if h.waiting.wake(); h.committed != nil {
				h.committed()
			}
			tx.chargeCopiers(h.resource)
		}
	}
}

// Rollback undoes the transaction. If it fails, a device has refused, and its rows are in doubt.
func (tx *Tx) Rollback() (failed error) {
	for _, h := range tx.held {
		if h.isChanged() {
			failed = errors.Join(failed, h.state.Undo(&tx.Tx))
		}
	}
	tx.leaveDemand()
	return failed
}

// End releases the locks.
func (tx *Tx) End() {
	for _, v := range tx.assigned {
		v.assigned = device.Span{}
	}
	for _, h := range tx.held {
		if h.exclusive {
			h.lock.Unlock()
		} else {
			h.lock.RUnlock()
		}
	}
	tx.Reset()
	tx.news.reset()
	tx.BeforeAppend = nil
	tx.held, tx.changed, tx.draws = cleared(tx.held), cleared(tx.changed), cleared(tx.draws)
	tx.admitted, tx.assigned = cleared(tx.admitted), cleared(tx.assigned)
}

// cleared returns s with no elements, and drops its references to resources that may be deleted.
func cleared[T any](s []T) []T {
	clear(s)
	return s[:0]
}
