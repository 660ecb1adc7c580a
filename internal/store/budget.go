package store

import (
	"sync"

	"github.com/replayring/replayring/internal/fault"
)

// budget bounds the log's size. A snapshot is due once the log holds factor times the tables' bytes, plus slack.
// Writers may then log another slack, and after that one byte for each byte that the snapshot writes.
// So writers that outrun a snapshot are slowed to its pace, not stopped until it ends.
type budget struct {
	factor, slack int64
	due           chan struct{} // notified when a writer passes trigger

	mu       sync.Mutex
	changed  sync.Cond
	trigger  int64 // the position past which a snapshot is due
	limit    int64 // the position past which writers wait, while progress is 0
	progress int64 // the bytes that the running snapshot has written
	failure  error // of the last snapshot
	released bool
}

func newBudget(factor, slack int64) *budget {
	b := &budget{factor: factor, slack: slack, due: make(chan struct{}, 1)}
	b.changed.L = &b.mu
	return b
}

func (b *budget) update(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
	b.changed.Broadcast()
}

// setLimits sets the bounds for a log that starts at position start, and returns the trigger.
func (b *budget) setLimits(start, tableBytes int64) int64 {
	trigger := start + b.factor*tableBytes + b.slack
	// The limit never falls, or deleting a table would stop the others' writers.
	b.update(func() { b.trigger, b.limit = trigger, max(b.limit, trigger+b.slack) })
	return trigger
}

func (b *budget) advance(progress int64) { b.update(func() { b.progress = progress }) }

// finish records the outcome of a snapshot.
func (b *budget) finish(err error) { b.update(func() { b.progress, b.failure = 0, err }) }

// release lets all writers through from now on. It is for shutdown.
func (b *budget) release() { b.update(func() { b.released = true }) }

// await blocks the writer of a record that ends at position, until the log is within its bounds. It does not wait
// while snapshots are failing, since no room would come: admit refuses new records then.
func (b *budget) await(position int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if position > b.trigger {
		notify(b.due)
	}
	for position > b.limit+b.progress && b.failure == nil && !b.released {
		b.changed.Wait()
	}
}

// awaitRoom blocks while a log that ends at end() is past its limit, with the same exceptions as await.
func (b *budget) awaitRoom(end func() int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for end() > b.limit && b.failure == nil && !b.released {
		b.changed.Wait()
	}
}

// admit returns an error if snapshots are failing and the log, which ends at end(), is past its limit.
func (b *budget) admit(end func() int64) error {
	b.mu.Lock()
	failure, limit := b.failure, b.limit
	b.mu.Unlock()
	if failure == nil || end() <= limit {
		return nil
	}
	return fault.OutOfSpace.Errorf("the log is at its size limit until a snapshot succeeds: %w", failure)
}

// notify sends a signal unless one is already pending.
func notify(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
