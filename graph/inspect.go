package graph

import (
	"cmp"
	"errors"
	"math"
	"slices"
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
	err = en.onLatest(func(en *entry) error {
		t := en.resource.(*buffer.Table)
		_, err := e.transact(t, buffer.Read, func(r *run) { failed = look(r.tx.Inspect(t)) })
		return err
	})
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

// wait describes a waiting run. It does not refer to the run, which is reused as soon as it ends.
type wait struct {
	asker
	writer  string
	since   time.Time
	refusal error // of its last attempt
	holdup  buffer.Holdup
}

// asker is a client, and what it asks for.
type asker struct {
	client, name, verb string
	kind               Kind
}

func (r *run) asker() asker {
	return asker{client: inspect.Client(r.ctx), kind: r.program.of.kind, name: r.program.of.name, verb: r.program.verb}
}

// reason says why the run waits now.
func (w wait) reason() error { return cmp.Or(w.holdup.Reason(), w.refusal) }

// Waiters returns the requests that are waiting, longest first.
func (e *Engine) Waiters() []inspect.Waiter {
	_, all := e.SomeWaiters(math.MaxInt, func(Kind, string) bool { return true })
	return all
}

// SomeWaiters returns how many requests wait for the things that include picks, and some that have waited longest.
func (e *Engine) SomeWaiters(most int, include func(Kind, string) bool) (total int, longest []inspect.Waiter) {
	var all []wait
	for _, value := range e.parked.Range {
		if w := value.(wait); include(w.kind, w.name) {
			all = append(all, w)
		}
	}
	slices.SortFunc(all, func(a, b wait) int { return a.since.Compare(b.since) })
	longest = make([]inspect.Waiter, min(len(all), most))
	for i := range longest {
		w := all[i]
		longest[i] = inspect.Waiter{
			Kind: string(w.kind), Name: w.name, Verb: w.verb, Client: w.client, Writer: w.writer,
			Seconds: time.Since(w.since).Seconds(), Reason: w.reason().Error(),
		}
	}
	return len(all), longest
}
