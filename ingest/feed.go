package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// rejectionCodes are the errors that blame the record. After any other, the record is tried again.
var rejectionCodes = []fault.Code{fault.Invalid, fault.Malformed, fault.TooLarge, fault.Aborted}

// errBulky ends a run before a bulky record, so that a run holds at most one.
var errBulky = errors.New("a bulky record starts a run of its own")

var errRefused = errors.New("some rows were refused, and not stored: their groups were sealed, dropped, unknown or of an expired version")

// feed commits the entries in order, in as few runs as the engine allows. Only one goroutine may be in it.
// It stops early only if ctx ends. The entries that are left then have changed nothing.
func (s *source) feed(ctx context.Context, entries []*entry) {
	ctx = inspect.WithClient(ctx, s.clientName())
	defer s.setFeeding(feeding{})
	for retry, since := (backoff{}), time.Now(); len(entries) > 0 && ctx.Err() == nil; {
		s.setFeeding(feeding{since: since, failed: s.feeding.failed, reason: s.feeding.reason})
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
			s.setFeeding(feeding{since: since, failed: !backPressure, reason: err})
			retry.wait(ctx)
		}
	}
}

// clientName is how the engine's list of waiters shows the source.
func (s *source) clientName() string { return "source " + s.name }

// feedSome commits the first n entries in one run. An error is about the first, and means that nothing has changed.
func (s *source) feedSome(ctx context.Context, entries []*entry) (n int, _ error) {
	a := &attempt{source: s}
	appending := a.beforeAppend
	n, rows, err := s.target.program().Feed(ctx, len(entries), func(f graph.Feeding, i int) error {
		if i == 0 {
			a.undo()
		}
		if entries[i].bulky && i > 0 {
			return errBulky
		}
		a.feeding, a.current = f, entries[i]
		runs, err := a.admit()
		inputs := a.current.inputs
		if runs && a.current.bulky {
			inputs, err = decodeValue(a.current.Message, a.current.format, s.decoder)
		}
		if !runs || err != nil {
			return err
		}
		e := a.current
		return f.Run(graph.Record{Inputs: inputs, Stream: e.stream(), Version: e.version, Epoch: e.epoch}, appending)
	}, a.finish)
	if err != nil {
		a.undo()
		return 0, err
	}
	if a.counts.Rows, a.counts.Refused = int64(rows.Appended), int64(rows.Refused); rows.Refused > 0 {
		a.warning = cmp.Or(a.warning, errRefused)
	}
	a.commit()
	return n, nil
}
