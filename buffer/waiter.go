package buffer

import (
	"slices"
	"sync"

	"github.com/replayring/replayring/buffer/internal/limiter"
)

// Waiter is a request that waits between attempts at a transaction, holding no lock.
type Waiter struct {
	// Wake receives when another attempt is worth making.
	Wake chan struct{}

	watched []*waiting // the resources whose every change wakes it
	line    *waiting   // the table in whose line it stands, if any
	side    limiter.Side
	need    int  // the committed rows that its sample needs; guarded by line.mu
	spans   bool // whether it names more than that table; guarded by line.mu
}

// NewWaiter returns a waiter. Leave must be called when its request ends.
func NewWaiter() *Waiter { return &Waiter{Wake: make(chan struct{}, 1)} }

// blockage records which table held a transaction back, if that table serves its waiters in the order of arrival.
type blockage struct {
	line   *waiting
	side   limiter.Side
	need   int
	behind bool // it lacked nothing, but earlier waiters go first
}

// waiting holds the waiters of one resource.
type waiting struct {
	mu       sync.Mutex
	watchers []*Waiter    // woken by any change
	lines    [2][]*Waiter // by side; only the first of each is woken, and it wakes the next when it leaves
}

func (w *Waiter) nudge() {
	select {
	case w.Wake <- struct{}{}:
	default:
	}
}

func (q *waiting) wake() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, w := range q.watchers {
		w.nudge()
	}
	q.wakeFirsts()
}

func (q *waiting) wakeFirsts() {
	for _, line := range q.lines {
		if len(line) > 0 {
			line[0].nudge()
		}
	}
}

// wakeAppends wakes the first waiting append, and those that also name another resource, but not the caller.
func (q *waiting) wakeAppends(caller *Waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for i, w := range q.lines[limiter.Appending] {
		if (i == 0 || w.spans) && w != caller {
			w.nudge()
		}
	}
}

// ahead returns the number of waiters that come before w, which may be nil, on one side.
func (q *waiting) ahead(w *Waiter, s limiter.Side) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.Index(q.lines[s], w); i >= 0 {
		return i
	}
	return len(q.lines[s])
}

// rival returns the rows that the first waiting sample needs, if w's append would be the first in its own line.
// Otherwise it returns 0.
func (q *waiting) rival(w *Waiter) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	samples, appends := q.lines[limiter.Drawing], q.lines[limiter.Appending]
	if w == nil || len(samples) == 0 || samples[0] == w || len(appends) > 0 && appends[0] != w {
		return 0
	}
	return samples[0].need
}

// Park registers the waiter of a transaction that was not ready. It comes after Rollback and before End,
// so that no change is missed. A waiter keeps its place in a line from one attempt to the next.
func (tx *Tx) Park() {
	w, b := tx.Waiter, tx.blocked
	if w.line != b.line || w.side != b.side {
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
	q, newNeed := b.line, w.line == nil || w.need != b.need
	if w.line == nil {
		q.lines[b.side] = append(q.lines[b.side], w)
	}
	w.line, w.side, w.need = q, b.side, b.need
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
	if wasFirst {
		q.wakeFirsts()
	}
}

func (w *Waiter) is(other *Waiter) bool { return w == other }

func (q *waiting) count() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.watchers) + len(q.lines[limiter.Drawing]) + len(q.lines[limiter.Appending])
}
