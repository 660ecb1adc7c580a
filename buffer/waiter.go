package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
)

// Waiter is a request that waits between attempts at a transaction, holding no lock.
type Waiter struct {
	// Wake receives when another attempt is worth making.
	Wake chan struct{}

	watched  []*waiting // the resources whose every change wakes it
	blockage            // its line is nil unless it stands in one. The rest, like the next two, is guarded by line.mu
	spans    bool       // whether it names more than that table
	called   bool       // whether it was woken for groups or units that it has yet to take
}

// NewWaiter returns a waiter. Leave must be called when its request ends.
func NewWaiter() *Waiter { return &Waiter{Wake: make(chan struct{}, 1)} }

// blockage records which table held a transaction back, if that table keeps such waiters in a line.
type blockage struct {
	line   *waiting
	side   limiter.Side
	need   int  // the committed rows that a sample needs, the groups to open, or the units that a consume needs
	behind bool // it lacked nothing, but earlier waiters go first

	// eager says that no count tells when it can go, so every change wakes it: it has a budget, may skip its line, or follows a change of the table.
	eager   bool
	commits uint64 // the table's count when it last looked

	consumer *consumer.Consumer
	budget   budget
	acked    int // the consumer's leases that its transaction would end
}

func (w *Waiter) nudge() {
	select {
	case w.Wake <- struct{}{}:
	default:
	}
}

// Park registers the waiter of a transaction that was not ready. It comes after Rollback and before End,
// so that no change is missed. A waiter keeps its place in a line from one attempt to the next.
func (tx *Tx) Park() {
	w, b := tx.Waiter, tx.blocked
	if w.line != b.line || w.side != b.side || w.consumer != b.consumer {
		w.leaveLine()
	}
	w.unwatch()
	for _, h := range tx.held {
		q := &h.waiting
		q.mu.Lock()
		if q == b.line {
			w.spans = len(tx.held) > 1
			w.join(b)
		} else {
			q.watchers, w.watched = append(q.watchers, w), append(w.watched, q)
		}
		q.mu.Unlock()
	}
}

// join puts the waiter in a line, whose lock is held, unless it stands there already.
func (w *Waiter) join(b blockage) {
	q, newNeed := b.line, w.line == nil || w.need != b.need || b.eager && w.commits != b.commits
	if wasEager := w.line != nil && w.eager; b.eager && !wasEager {
		q.eager = append(q.eager, w)
	} else if wasEager && !b.eager {
		q.eager = slices.DeleteFunc(q.eager, w.is)
	}
	if w.line == nil {
		q.lines[b.side] = append(q.lines[b.side], w)
	}
	if w.blockage, w.called = b, false; newNeed && (b.side == limiter.Consuming || b.eager && q.lines[b.side][0] != w) {
		q.wakeFirsts() // an append or an open may now be deadlocked, which its next attempt reports
	}
	if q.lines[b.side][0] != w {
		return
	}
	if b.behind { // the waiters that were ahead have left since the attempt, so nobody else will wake it
		w.nudge()
	}
	if appends := q.lines[limiter.Appending]; newNeed && b.side == limiter.Drawing && len(appends) > 0 {
		appends[0].nudge() // this sample and that append may now deadlock, which the append's next attempt reports
	}
}

// Leave gives up the waiter's place.
func (w *Waiter) Leave() {
	w.unwatch()
	w.leaveLine()
}

func (w *Waiter) unwatch() {
	for _, q := range w.watched {
		q.mu.Lock()
		q.watchers = slices.DeleteFunc(q.watchers, w.is)
		q.mu.Unlock()
	}
	w.watched = w.watched[:0]
}

func (w *Waiter) leaveLine() {
	q := w.line
	if q == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	wasFirst := q.lines[w.side][0] == w
	q.lines[w.side], w.line = slices.DeleteFunc(q.lines[w.side], w.is), nil
	if w.eager {
		q.eager = slices.DeleteFunc(q.eager, w.is)
	}
	if wasFirst && w.side == limiter.Appending {
		q.firstWhy = ""
	}
	if wasFirst || w.eager || w.side >= limiter.Opening { // this waiter may have been the way out of a deadlock
		q.wakeFirsts()
	}
	// It was woken for groups or units, and has not taken them. Without the table's lock, only waking all can find a taker.
	for i := 0; w.called && i < len(q.lines[w.side]); i++ {
		q.lines[w.side][i].nudge()
	}
	w.called = false
}

// served takes the waiter out of its line as its transaction commits. If it stayed any longer, it could be taken for stuck.
func (w *Waiter) served() {
	if w == nil || w.line == nil {
		return
	}
	w.line.mu.Lock()
	w.called = false
	w.line.mu.Unlock()
	w.leaveLine()
}

func (w *Waiter) is(other *Waiter) bool { return w == other }
