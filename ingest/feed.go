package ingest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// rejectionCodes are the errors that blame the record. After any other, the record is tried again.
var rejectionCodes = []fault.Code{fault.Invalid, fault.Malformed, fault.TooLarge, fault.Aborted}

// feed commits the entries in order, in as few runs as the engine allows. Only one goroutine may be in it.
// It stops early only if ctx ends. The entries that are left then have changed nothing.
func (s *source) feed(ctx context.Context, entries []*entry) {
	ctx = inspect.WithClient(ctx, "source "+s.name)
	defer s.setFeeding(feeding{})
	for retry, since := (backoff{}), time.Now(); len(entries) > 0 && ctx.Err() == nil; {
		s.setFeeding(feeding{since: since, failed: s.feeding.failed})
		n, err := s.feedSome(ctx, entries)
		switch first, code := entries[0], fault.CodeOf(err); {
		case err == nil:
			entries, retry, since = entries[n:], backoff{}, time.Now()
			s.setFeeding(feeding{})
		case ctx.Err() != nil:
		case first.hasRows() && slices.Contains(rejectionCodes, code):
			first.rejection = err
			first.partition.reject(ctx, entries[:1])
		default:
			s.report(first.partition.wrap(fmt.Errorf("offset %d is held back: %w", first.Offset, err)))
			backPressure := code == fault.Conflict || code == fault.NotReady || code == fault.OutOfSpace
			s.setFeeding(feeding{since: since, failed: !backPressure})
			retry.wait(ctx)
		}
	}
}

// feedSome commits the first n entries in one run. An error is about the first, and means that nothing has changed.
func (s *source) feedSome(ctx context.Context, entries []*entry) (n int, _ error) {
	a := &attempt{source: s}
	appending := a.beforeAppend
	n, rows, err := s.target.program.Feed(ctx, len(entries), func(f graph.Feeding, i int) error {
		if i == 0 {
			a.undo()
		}
		a.feeding, a.current = f, entries[i]
		if runs, err := a.admit(); !runs {
			return err
		}
		return f.Run(a.current.inputs, a.current.stream(), appending)
	}, a.finish)
	if err != nil {
		a.undo()
		return 0, err
	}
	a.counts.Rows = int64(rows)
	a.commit()
	return n, nil
}

// attempt is what one attempt at a run has decided. Decisions are made within the run, under its locks,
// because they depend on the streams that a graph works out and on the ids that the rows get.
type attempt struct {
	*source
	feeding graph.Feeding
	current *entry

	touched      []*partition
	doubts       []graph.Doubt
	writerDoubts map[writerOnPartition][]interval
	counts       counters
	rejectedLast int64 // how many records were rejected after the last that was accepted
	warning      error
}

// admit moves the current entry's partition past it, and reports whether its rows are to be applied.
func (a *attempt) admit() (runs bool, _ error) {
	e := a.current
	p := e.partition
	if !p.touched {
		p.touched, p.pending, a.touched = true, p.progress, append(a.touched, p)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending.pass(e)
	switch {
	case e.Jump != nil:
		a.admitJump()
		return false, nil
	case e.Hidden:
		return false, nil
	case e.rejection != nil:
		if p.pending.accepted { // until then, it may be read again with other settings
			a.takeSeq()
			p.noteRejection(e)
		}
		a.countRejected(1)
		return false, nil
	}
	switch a.takeSeq(); e.order {
	case duplicate:
		a.counts.Duplicates++
		return false, nil
	case tooOld:
		return false, fault.Invalid.Errorf("seq %d is too far behind its writer's latest to tell whether it is a duplicate", e.seq)
	default:
	}
	if a.target.episodes {
		a.noteTimestamp(e.Timestamp, a.feeding.Now)
	}
	a.serial++
	a.counts.Records, a.rejectedLast, p.pending.accepted = a.counts.Records+1, 0, true
	return true, nil
}

func (a *attempt) admitJump() {
	e := a.current
	p, j := e.partition, e.Jump
	if j.Gap {
		p.pending.gaps.All = p.pending.gaps.add()
	}
	if e.move != nil {
		e.move(a)
	}
	a.countRejected(j.Unreadable)
	switch a.counts.Lost += j.Lost; {
	case j.Lost > 0 && e.move == nil:
		a.warning = p.wrap(fmt.Errorf("%d records before offset %d were deleted before they were read", j.Lost, e.Offset+1))
	case j.Truncated > 0:
		a.warning = p.wrap(fmt.Errorf("an unclean election removed %d records from offset %d on, whose rows stay; reading goes on from there", j.Truncated, e.Offset+1))
	case j.Compacted > 0 && a.target.episodes:
		a.warn(func() error { return errors.New("compaction has removed records, so its streams have gaps there") })
	}
}

func (a *attempt) countRejected(records int64) {
	a.counts.Rejected, a.rejectedLast = a.counts.Rejected+records, a.rejectedLast+records
}

// takeSeq sets the current entry's order and writerGap.
func (a *attempt) takeSeq() {
	e := a.current
	if e.seq < 0 {
		return
	}
	p := e.partition
	var doubt interval
	if e.order, doubt = p.writers.take(e.writer, e.seq, e.Offset, a.feeding.Now); e.order == disordered || e.order == tooOld {
		p.writers.noteGap(e.writer, p.pending.gaps.add())
	}
	e.writerGap = p.writers.all.values[e.writer].gap
	a.doubtWriter(e.writer, doubt)
}

// doubtWriter has the rows separated that a writer to the current entry's partition has joined within an interval.
func (a *attempt) doubtWriter(id writerID, doubt interval) {
	if doubt.to == nil {
		return
	}
	if a.writerDoubts == nil {
		a.writerDoubts = map[writerOnPartition][]interval{}
	}
	key := writerOnPartition{a.current.partition.id, id}
	a.writerDoubts[key] = append(a.writerDoubts[key], doubt)
}

// warn has a problem with the current entry reported if the attempt is committed. Only the first is worked out.
func (a *attempt) warn(problem func() error) {
	if a.warning == nil {
		a.warning = a.current.partition.wrap(problem())
	}
}

// finish ends the attempt's changes to the tables, and returns its marks.
func (a *attempt) finish(graph.Feeding) (marks []effect.Mark) {
	a.separate()
	a.trimStreams()
	for _, p := range a.touched {
		if p.pending.accepted {
			p.pending.stored = p.pending.at
		}
		if p.pending.accepted || p.pending.stored != p.stored || p.pending.restarts != p.restarts {
			marks = append(marks, p.bookmark())
		}
		for _, l := range p.ledgers() {
			marks = l.appendMarks(marks)
		}
	}
	return a.histories.appendMarks(a.streams.appendMarks(marks))
}

func (a *attempt) commit() {
	a.streams.commit()
	a.histories.commit()
	if a.warning != nil {
		a.report(a.warning)
	}
	a.mu.Lock() // so that a status has the counts that go with its offsets
	defer a.mu.Unlock()
	if a.source.counts.add(a.counts); a.counts.Records > 0 {
		a.source.rejectedLast = 0
	}
	a.source.rejectedLast += a.rejectedLast
	for _, p := range a.touched {
		p.mu.Lock()
		for _, l := range p.ledgers() {
			l.commit()
		}
		p.progress, p.touched = p.pending, false
		p.mu.Unlock()
	}
}

func (a *attempt) undo() {
	a.streams.undo()
	a.histories.undo()
	for _, p := range a.touched {
		p.mu.Lock()
		for _, l := range p.ledgers() {
			l.undo()
		}
		p.touched = false
		p.mu.Unlock()
	}
	*a = attempt{source: a.source}
}
