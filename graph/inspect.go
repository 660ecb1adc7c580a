package graph

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/inspect"
)

// Inspect shows a table to monitoring. Writers wait while look runs, so it must be brief.
func (e *Engine) Inspect(table string, look func(inspect.Table) error) error {
	en, err := e.find(Table, table)
	if err != nil {
		return err
	}
	var failed error
	t := en.resource.(*buffer.Table)
	_, err = e.transact(t, buffer.Read, func(r *run) { failed = look(r.tx.Inspect(t)) })
	return cmp.Or(err, failed)
}

// Check compares every table and variable with its invariants. It is slow, and is for tests.
func (e *Engine) Check() (failed error) {
	for _, en := range e.catalog.all() {
		if en.resource != nil { // transact fails only if the thing has been removed or the engine has stopped
			_, _ = e.transact(en.resource, buffer.Read, func(*run) { failed = errors.Join(failed, en.resource.Check()) })
		}
	}
	return failed
}

// Waiters returns the requests that are waiting, longest first.
func (e *Engine) Waiters() []inspect.Waiter {
	e.parked.mu.Lock()
	now, all := time.Now(), make([]inspect.Waiter, 0, len(e.parked.runs))
	for r, wait := range e.parked.runs {
		kind, name, _ := strings.Cut(r.program.label, " ")
		all = append(all, inspect.Waiter{
			Kind: kind, Name: strings.Trim(name, `"`), Verb: r.program.verb, Client: inspect.Client(r.ctx), Writer: r.writer,
			Seconds: now.Sub(wait.since).Seconds(), Reason: wait.reason.Error(),
		})
	}
	e.parked.mu.Unlock()
	slices.SortFunc(all, func(a, b inspect.Waiter) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return all
}

// parked lists the runs that wait. A run that goes at its first attempt never comes here.
type parked struct {
	mu   sync.Mutex
	runs map[*run]wait
}

type wait struct {
	since  time.Time
	reason error
}

func (p *parked) note(r *run, w wait) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.runs[r] = w
}

func (p *parked) forget(r *run) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.runs, r)
}
