package buffer

import (
	"slices"
	"sync"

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

// waiting holds the waiters of one resource.
//
// Draws and appends go in the order of their arrival: only the first in a line is woken, and it wakes the next when it leaves.
// Opens and consumes go in any order, since a large one must not hold up a small one that would free its rows.
type waiting struct {
	mu       sync.Mutex
	watchers []*Waiter // woken by any change
	lines    [limiter.Sides][]*Waiter
	eager    []*Waiter // the waiters in the lines whose blockage is eager
	firstWhy string    // what holds the first append, if a row does

	supply func(blockage) int // of what an open or a consume waits for. It needs the table's lock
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
	for _, w := range q.eager {
		w.nudge()
	}
	q.wakeFirsts()
	q.call(limiter.Opening)
	q.call(limiter.Consuming)
}

// wakeFirsts leaves out the consumes. The first open is woken so that it can find out whether it is deadlocked.
func (q *waiting) wakeFirsts() {
	for _, line := range q.lines[:limiter.Consuming] {
		if len(line) > 0 {
			line[0].nudge()
		}
	}
}

// call wakes as many opens or consumes as there are groups or units for.
func (q *waiting) call(side limiter.Side) {
	if len(q.lines[side]) == 0 {
		return
	}
	promised := map[*consumer.Consumer]int{}
	for _, w := range q.lines[side] {
		if !w.eager && w.need <= q.supply(w.blockage)-promised[w.consumer] {
			w.called, promised[w.consumer] = true, promised[w.consumer]+w.need
			w.nudge()
		}
	}
}

// wakeAll wakes every waiter.
func (q *waiting) wakeAll() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, w := range slices.Concat(q.watchers, slices.Concat(q.lines[:]...)) {
		w.nudge()
	}
}

// sayWhy notes what holds the first append, for those behind it.
func (q *waiting) sayWhy(reason string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.firstWhy = "; " + reason
}

// whyFirstWaits returns that as a clause, after a semicolon, or "".
func (q *waiting) whyFirstWaits(side limiter.Side) string {
	q.mu.Lock()
	defer q.mu.Unlock()
	if side != limiter.Appending {
		return ""
	}
	return q.firstWhy
}

// consumes returns what the waiting consumes need, by consumer. It leaves one waiter out.
func (q *waiting) consumes(except *Waiter) map[*consumer.Consumer][]blockage {
	q.mu.Lock()
	defer q.mu.Unlock()
	wants := map[*consumer.Consumer][]blockage{}
	for _, w := range q.lines[limiter.Consuming] {
		if w != except {
			wants[w.consumer] = append(wants[w.consumer], w.blockage)
		}
	}
	return wants
}

// mayPass reports whether an append other than one is eager, and has yet to try the table as it is after some commits.
func (q *waiting) mayPass(except *Waiter, commits uint64) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.ContainsFunc(q.eager, func(w *Waiter) bool { return w != except && w.side == limiter.Appending && w.commits != commits })
}

// canOpen reports whether there is room for any waiting open but one.
func (q *waiting) canOpen(room int, except *Waiter) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.ContainsFunc(q.lines[limiter.Opening], func(w *Waiter) bool { return w != except && w.need <= room })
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

func (q *waiting) count() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	count := len(q.watchers)
	for _, line := range q.lines {
		count += len(line)
	}
	return count
}
