package store

import (
	"context"
	"runtime"
	"time"

	"github.com/replayring/replayring/internal/effect"
)

// A snapshot sleeps for snapshotRest after each snapshotBurst bytes, so that requests get its core. Yielding is not
// enough, because Go's scheduler polls the network promptly only on an idle core.
const (
	snapshotBurst = 1 << 20
	snapshotRest  = 200 * time.Microsecond
)

// snapshotResult marshals to the reply to a request for a snapshot.
type snapshotResult struct {
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
	err     error
}

// snapshotLoop takes every snapshot, one at a time, until ctx ends.
func (s *Store) snapshotLoop(ctx context.Context) {
	defer s.budget.release()
	ticker := time.NewTicker(s.tuning.maxLag)
	defer ticker.Stop()
	var retryAt time.Time // no automatic snapshot starts before this
	for {
		var waiting []chan<- snapshotResult
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		case <-s.budget.due:
		case first := <-s.requests:
			waiting = s.takeRequests(first)
		}
		due := s.snapshotDue() && time.Now().After(retryAt)
		if !due && waiting == nil {
			continue
		}
		began := time.Now()
		result := s.attemptSnapshot(ctx)
		if retryAt = (time.Time{}); result.err != nil {
			// Rest for as long as the attempt took, so that failing attempts get at most half of the disk's time.
			retryAt = time.Now().Add(time.Since(began) + s.tuning.maxLag)
		}
		for _, reply := range waiting {
			reply <- result
		}
	}
}

// takeRequests returns first and the other requests that are waiting, which one snapshot serves.
func (s *Store) takeRequests(first chan<- snapshotResult) []chan<- snapshotResult {
	waiting := []chan<- snapshotResult{first}
	for {
		select {
		case next := <-s.requests:
			waiting = append(waiting, next)
		default:
			return waiting
		}
	}
}

// snapshotDue updates the budget for the tables' present size, and reports whether the directory has outgrown it.
func (s *Store) snapshotDue() bool {
	tableBytes := s.engine.Bytes()
	trigger := s.budget.setLimits(s.snapshot.start, tableBytes)
	end := s.end() + s.staged.bytes()
	if tableBytes < s.snapshotTableBytes {
		end += max(0, s.snapshot.size-tableBytes) // the last snapshot holds deleted tables, which count as log
	}
	return end > trigger
}

// attemptSnapshot takes a snapshot, and passes the outcome to the statistics, the budget and the logger.
func (s *Store) attemptSnapshot(ctx context.Context) snapshotResult {
	began := time.Now()
	err := s.takeSnapshot(ctx)
	took := time.Since(began)
	s.mu.Lock()
	if err == nil {
		s.stats.Snapshots, s.stats.SnapshotTook = s.stats.Snapshots+1, took
	} else {
		s.stats.Failed++
	}
	s.mu.Unlock()
	switch {
	case err == nil:
		s.budget.setLimits(s.snapshot.start, s.engine.Bytes())
		s.budget.finish(nil)
		s.logger.Info("took a snapshot", "bytes", s.snapshot.size, "seconds", took.Seconds())
		return snapshotResult{Bytes: s.snapshot.size, Seconds: took.Seconds()}
	case ctx.Err() != nil:
		return snapshotResult{err: errClosed}
	default:
		err = diskFault("the snapshot failed", err)
		s.budget.finish(err)
		s.logger.Error("a snapshot failed, so the log is kept", "error", err)
		return snapshotResult{err: err}
	}
}

// takeSnapshot writes a snapshot while traffic goes on, and deletes the segments that it replaces.
//
// The engine is copied a chunk at a time, so the copy mixes older and newer states. The log makes it consistent.
// A new segment starts just before the copy, and a restore replays the log from there on top of the snapshot.
// Effects hold values and not operations, so replaying one that the copy already has does no harm, and whatever
// changed during the copy ends with its last value. That works only if the replay reaches the position at which
// the copy ended. So the header records that position, and the log is synced before the snapshot gets its name.
func (s *Store) takeSnapshot(ctx context.Context) error {
	var taken header
	tableBytes := s.engine.Bytes()
	err := writeAtomically(s.dir, snapshotName, func(f file) (err error) {
		if taken, err = s.dump(ctx, f); err != nil {
			return err
		}
		taken.synced = s.end()
		if err := s.log.flush(); err != nil {
			return err
		}
		return f.Write(0, taken.encode(snapshotMagic))
	})
	if err != nil {
		return err
	}
	// The new name must survive power loss before the segments go.
	if err := s.log.syncDirectory(); err != nil {
		return err
	}
	s.staged.forget(func(_ string, f stagedFile) bool { return f.position < taken.start })
	err = removeWhere(s.dir, func(name string) bool {
		number, isSegment := segmentNumber(name)
		return isSegment && number < taken.segment || s.staged.isLeftover(name)
	})
	if err == nil {
		tableBytes = max(tableBytes, s.engine.Bytes())
		s.mu.Lock()
		defer s.mu.Unlock()
		s.snapshot, s.snapshotTableBytes = taken, tableBytes
	}
	return err
}

// dump starts a new segment, writes the engine's state to f, and returns the header for which it left room.
func (s *Store) dump(ctx context.Context, f file) (header, error) {
	rotation, err := s.log.prepare()
	if err != nil {
		return header{}, err
	}
	defer rotation.abandon()
	h := header{dirID: s.log.dirID, size: headerSize}
	cut := func() error {
		h.segment, h.start = s.cut(rotation)
		return nil
	}
	var rested, synced int64 // h.size at the last sleep and the last sync
	err = s.engine.Dump(ctx, cut, func(set *effect.Set) error {
		r := encode(set)
		defer r.release()
		if err := f.Write(h.size, r.at(h.size-headerSize)...); err != nil {
			return err
		}
		h.size += r.size
		s.budget.advance(h.size)
		if h.size-rested >= snapshotBurst {
			rested = h.size
			runtime.Gosched()
			time.Sleep(snapshotRest)
		}
		if h.size-synced < s.tuning.syncBytes {
			return ctx.Err()
		}
		// Syncing as it goes bounds the dirty pages, and the wait of a log sync that queues behind them.
		synced = h.size
		return f.Sync()
	})
	if err != nil {
		return h, err
	}
	return h, s.engine.Err() // after a fault of the device, the copied bytes cannot be trusted
}

// cut returns the segment and the position from which the log follows a snapshot. No run is being logged meanwhile.
//
// That is a new segment, unless the current one was started by a snapshot that failed, and is still small: otherwise
// each failure would leave a file. Starting there is like having begun the copy earlier, if nothing was defined since.
func (s *Store) cut(next *rotation) (segment, start int64) {
	current, end := s.log.tail()
	logged := current.size - headerSize
	if current.number == s.lastCut && s.lastCut != s.snapshot.segment && !current.defines && logged <= s.tuning.slack/8 {
		next.abandon()
		return current.number, end - logged
	}
	s.lastCut = next.next.number
	return s.lastCut, next.commit()
}
