package graph

import (
	"cmp"
	"errors"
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
	now, all := time.Now(), []inspect.Waiter{}
	for _, value := range e.parked.Range {
		w := value.(wait)
		all = append(all, inspect.Waiter{
			Kind: string(w.program.of.kind), Name: w.program.of.name, Verb: w.program.verb, Client: w.client, Writer: w.writer,
			Seconds: now.Sub(w.since).Seconds(), Reason: w.reason.Error(),
		})
	}
	slices.SortFunc(all, func(a, b inspect.Waiter) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return all
}

// wait describes a waiting run. It does not refer to the run, which is reused as soon as it ends.
type wait struct {
	program        *Program
	client, writer string
	since          time.Time
	reason         error
}
