package store

import (
	"context"
	"sync"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// syncState implements group commit. One sync runs at a time, and covers all that was logged when it began.
// Callers that arrive meanwhile wait for it, and if it did not cover them, one of them runs the next for all.
type syncState struct {
	mu       sync.Mutex
	done     sync.Cond
	running  bool
	rounds   int       // syncs that have succeeded
	position int64     // the log is on disk up to here
	asOf     time.Time // every record appended before this time is on disk
}

// err is nil until the log fails, which is permanent: after a failed sync the system may have dropped the data,
// and a second sync would still report success.
func (l *changeLog) err() error { return context.Cause(l.failed) }

// fail returns the log's first failure, which is this one unless there was an earlier.
func (l *changeLog) fail(doing string, err error) error {
	l.setFailed(fault.Unavailable.Errorf("%s failed, so the data directory takes no more changes; "+
		"check the disk, then restart the server: %w", doing, err))
	return l.err()
}

// lag returns an upper bound on the age of the oldest record that is not on disk.
func (l *changeLog) lag() time.Duration {
	l.syncs.mu.Lock()
	defer l.syncs.mu.Unlock()
	return time.Since(l.syncs.asOf)
}

// syncTo returns when the log is on disk up to position.
func (l *changeLog) syncTo(position int64) error {
	s := &l.syncs
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.running && s.position < position {
		s.done.Wait()
	}
	if s.position >= position {
		return nil
	}
	return l.runSync()
}

// flush puts all records on disk, closes the retired segments, and syncs the marker.
func (l *changeLog) flush() error {
	if err := l.syncNow(); err != nil {
		return err
	}
	if err := l.marker.sync(); err != nil {
		return l.fail("syncing the marker", err)
	}
	return nil
}

// syncNow returns after a sync that began after the call. Unlike syncTo, it runs one even if nothing new was logged,
// which closes the retired segments and resets the lag.
func (l *changeLog) syncNow() error {
	s := &l.syncs
	s.mu.Lock()
	defer s.mu.Unlock()
	want := s.rounds + 1
	if s.running {
		want++ // the running sync may have begun before the call
	}
	for s.running && s.rounds < want {
		s.done.Wait()
	}
	if s.rounds >= want {
		return l.err()
	}
	return l.runSync()
}

// awaitSync returns once no sync is running.
func (l *changeLog) awaitSync() {
	l.syncs.mu.Lock()
	defer l.syncs.mu.Unlock()
	for l.syncs.running {
		l.syncs.done.Wait()
	}
}

// runSync runs one sync. The caller holds syncs.mu, which is released meanwhile, and no other sync may be running.
func (l *changeLog) runSync() error {
	if err := l.err(); err != nil {
		return err
	}
	s := &l.syncs
	s.running = true
	began, from := time.Now(), s.position
	s.mu.Unlock()
	to, err := l.syncFrom(from)
	s.mu.Lock()
	s.running = false
	s.done.Broadcast()
	if err != nil {
		return l.fail("syncing the log", err)
	}
	s.position, s.asOf = to, began
	s.rounds++
	return nil
}

// syncFrom syncs the segments, which are already on disk up to synced, and returns the position now on disk.
// It then writes that position to the marker, but leaves the marker's own sync to flush.
func (l *changeLog) syncFrom(synced int64) (int64, error) {
	l.mu.Lock()
	retired, current, end := l.retired, l.current, l.end
	l.mu.Unlock()
	if end == synced && len(retired) == 0 {
		return end, nil
	}
	for _, f := range retired {
		if err := f.Sync(); err != nil {
			return 0, err
		}
	}
	if err := current.file.Sync(); err != nil {
		return 0, err
	}
	l.mu.Lock()
	l.retired = l.retired[len(retired):]
	l.mu.Unlock()
	for _, f := range retired {
		f.Close() // synced, so there is nothing left to report
	}
	return end, l.marker.write(header{dirID: l.dirID, segment: current.number, synced: end})
}

// syncDirectory fails the log, unless it only lacked room or a descriptor. The caller must then not rely on the
// name that it made, and the next attempt makes that name anew.
func (l *changeLog) syncDirectory() error {
	err := l.dir.Sync()
	if err != nil && !isExhausted(err) {
		return l.fail("syncing the directory", err)
	}
	return err
}
