package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/retry"
)

// run is the state of one request. Runs are pooled, so the hot path allocates nothing.
type run struct {
	ctx     context.Context
	engine  *Engine
	program *Program

	grant  *access.Grant
	asJSON bool
	locks  buffer.Locks
	params buffer.Params
	draws  []mixDraw // of a mix, by place
	omit   []bool    // by output
	writer string
	seq    int64
	stream *int64 // stands in for a missing _stream
	into   device.Span
	shared []SharedInput
	seat   Seat

	origins    []origin
	sequenced  bool // as of its last attempt
	keepsReply bool // for a retry, if it is sequenced
	idsOnHost  bool

	work       device.Work
	quota      quota
	tx         buffer.Tx
	registers  []device.Array
	deadline   time.Time
	iterations int
	overdue    buffer.Overdue // after an attempt
	effects    effect.Set
	position   int64 // in the journal; notRecorded if there is nothing to wait for
	result     Result

	call     buffer.Call
	operands []device.Array
	columns  []device.Column
}

// forever is a timeout that only the context ends.
const forever time.Duration = 1<<63 - 1

func (e *Engine) newRun(ctx context.Context, p *Program) *run {
	e.noteRequest()
	r, _ := e.runs.Get().(*run)
	if r == nil {
		r = &run{engine: e, work: device.Work{Host: e.config.Host, Limit: e.limits.WorkingBytes}}
		r.tx.Work, r.result.run, r.work.More = &r.work, r, r.growQuota
	}
	r.ctx, r.program, r.locks = ctx, p, p.locks
	return r
}

func (r *run) release() {
	r.freeScratch()
	r.registers, r.operands, r.columns = wiped(r.registers), wiped(r.operands), wiped(r.columns)
	r.result.Outputs, r.call, r.into = wiped(r.result.Outputs), buffer.Call{}, device.Span{}
	r.ctx, r.program, r.locks, r.writer, r.stream, r.effects = nil, nil, nil, "", nil, effect.Set{}
	r.shared, r.seat, r.grant, r.asJSON = nil, nil, nil, false
	r.origins, r.draws, r.sequenced = wiped(r.origins), wiped(r.draws), false
	r.keepsReply = false
	r.engine.runs.Put(r)
}

// wiped returns s with no elements, and no references left in its memory.
func wiped[T any](s []T) []T {
	clear(s[:cap(s)])
	return s[:0]
}

// execute makes attempts at a transaction until one commits or the timeout has passed. See complete.
func (r *run) execute(timeout time.Duration, body func() error) error {
	r.tx.Waiter = nil
	if timeout > 0 {
		r.tx.Waiter = buffer.NewWaiter()
	}
	err := r.attempt(body)
	if timeout > 0 && errors.Is(err, fault.NotReady) {
		return r.waitAndRetry(timeout, body, err)
	}
	if lapses := &r.engine.lapses; lapses.any.Load() && !errors.Is(err, fault.NotReady) {
		lapses.take(r.asker(), time.Now()) // this request has ended the client's wait
	}
	return err
}

// complete waits, holding no lock, until the devices have done a committed run's work and the journal has made it
// durable. It also waits for a copy that the run has outrun. An error stops the engine.
func (r *run) complete() error {
	r.tx.AwaitCopiers()
	if err := r.work.Wait(); err != nil {
		return r.engine.stopOn(err)
	}
	return r.engine.awaitDurable(r.position)
}

// waitAndRetry waits, holding no lock and no memory, for a change that calls for another attempt.
func (r *run) waitAndRetry(timeout time.Duration, body func() error, err error) error {
	e := r.engine
	defer r.tx.Waiter.Leave()
	if refusal := r.beginWait(err); refusal != nil {
		return refusal
	}
	defer r.endWait()
	timer, since := time.NewTimer(timeout), time.Now()
	defer timer.Stop()
	defer e.parked.Delete(r)
	shown := wait{asker: r.asker(), writer: r.writer, since: e.lapses.take(r.asker(), since)}
	for errors.Is(err, fault.NotReady) {
		shown.refusal, shown.holdup = err, r.tx.Holdup()
		e.parked.Store(r, shown)
		r.freeScratch()
		wake := r.tx.Waiter.Wake
		if r.quota.lacked > 0 {
			if r.awaitScratch(since.Add(timeout)) {
				err = r.attempt(body)
				continue
			}
			wake = nil // one of the other cases has ended the wait
		}
		select {
		case <-wake:
			err = r.attempt(body)
		case <-timer.C:
			e.lapses.add(shown.asker, shown.since, time.Now())
			return shown.reason()
		case <-r.ctx.Done():
			return abandoned(r.ctx)
		case <-e.draining.Done():
			return errShuttingDown
		case <-e.stopped:
			return e.Err()
		}
	}
	return err
}

// abandoned returns an error once the client has gone.
func abandoned(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return fault.Unavailable.Errorf("the request was given up: %w", err)
	}
	return nil
}

// attempt runs body under the run's locks, and commits or undoes all of it. If an open group holds it back,
// that group times out by a run of its own, which a later failure cannot undo, and body is tried again.
func (r *run) attempt(body func() error) error {
	for {
		err := r.attemptOnce(body)
		overdue := r.overdue
		if r.overdue = (buffer.Overdue{}); overdue.Table == nil {
			return err
		}
		r.freeScratch()
		if err := r.engine.commitOwn(overdue.Table, func(tx *buffer.Tx) error { return tx.TimeOut(overdue) }); err != nil {
			return err
		}
	}
}

func (r *run) attemptOnce(body func() error) error {
	e := r.engine
	if r.writer != "" {
		e.writers.Enter(r.writerKey())
		defer e.writers.Leave(r.writerKey())
	}
	defer r.tx.End()
	defer e.stopOnPanic()
	r.tx.Journaled, r.position, r.effects = e.journal != nil, notRecorded, effect.Set{}
	r.quota.metered, r.quota.lacked = r.program.verb != "", 0 // the engine's own steps have no verb
	defer func() { r.quota.metered = false }()
	if err := r.takeShared(); err != nil {
		return cmp.Or(e.stopOn(r.work.Err()), err)
	}
	begun := r.tx.Begin(r.locks)
	if err := cmp.Or(e.available(), begun, r.checkDraws()); err != nil { // a shutdown is the reason if it has closed a table
		return err
	}
	if r.sequenced = r.writer != "" && r.tx.MayChange(); r.sequenced {
		if repeat, err := r.cachedReply(); repeat || err != nil {
			return err
		}
	}
	r.deadline, r.iterations = time.Now().Add(e.limits.RunTime), 0
	err := body()
	if err == nil {
		err = r.commit(r.sequenced)
	}
	if err == nil {
		return nil
	}
	r.quota.metered = false
	if stopped := e.stopOn(errors.Join(r.tx.Rollback(), r.work.Err())); stopped != nil {
		return stopped
	}
	if r.quota.lacked > 0 || !errors.Is(err, fault.NotReady) {
		return err
	}
	if r.overdue, err = r.tx.Explain(err); r.tx.Waiter != nil && r.overdue.Table == nil && errors.Is(err, fault.NotReady) {
		r.tx.Park()
	}
	return err
}

// stopOnPanic stops the engine, since a panic may have left a transaction half applied.
func (e *Engine) stopOnPanic() {
	if cause := recover(); cause != nil {
		e.Stop(fmt.Errorf("a run panicked: %v", cause))
		panic(cause)
	}
}

func (r *run) commit(sequenced bool) (err error) {
	e := r.engine
	if err := abandoned(r.ctx); err != nil {
		return err
	}
	copiesReply := sequenced && r.keepsReply && !r.hasRunOfIDs()
	if r.effects.Changes, err = r.tx.Prepare(); err == nil && copiesReply {
		err = r.work.AwaitDownloads() // fails only with a fault, after which no undo is needed
	}
	if err != nil {
		return err
	}
	r.quota.metered = false
	marks := r.effects.Marks
	var applied retry.AppliedRequest
	if sequenced {
		applied = r.appliedRequest()
	}
	if e.journal != nil && (sequenced || len(r.effects.Changes)+len(marks) > 0) {
		if sequenced {
			r.effects.Marks = append(r.effects.Marks, applied.Marks(r.writerKey(), r.result.Outputs)...)
		}
		e.recording.RLock()
		defer e.recording.RUnlock()
		if r.position, err = e.record(&r.effects); err != nil {
			return err
		}
	}
	r.tx.Commit()
	e.marks.apply(marks)
	if sequenced {
		applied.Position = r.position
		e.writers.Remember(r.writerKey(), applied, r.result.Outputs, copiesReply)
	}
	return nil
}

func (r *run) runSteps(steps []step) error {
	for _, s := range steps {
		err := s.run(r)
		if s.id == "" { // a route has one step, which runTimed times
			return err
		}
		if errors.Is(err, device.ErrDeadline) || err == nil && time.Until(r.deadline) < 0 {
			err = r.engine.tooSlow()
		}
		if err != nil {
			return fmt.Errorf("node %q: %w", s.id, err)
		}
	}
	return nil
}
