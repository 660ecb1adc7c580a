package buffer

import (
	"slices"
	"sync"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
)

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

func (q *waiting) count() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	count := len(q.watchers)
	for _, line := range q.lines {
		count += len(line)
	}
	return count
}
