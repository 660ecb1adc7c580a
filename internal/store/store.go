// Package store keeps an engine's state in a directory, as a snapshot and a log of the effects since.
//
// Each committed run appends one record to the log, and a goroutine syncs the log twice a second or on demand.
// Another takes snapshots, which let it delete the log's older segments. A third file, the marker, says how much
// of the log has reached the disk, so that start-up can tell a crash's torn tail from damage.
// A restore, a copy or an alter writes a staged file, which one record then makes part of the log.
//
// The package also reads and writes checkpoints, which are made of the same records.
//
// docs/operate/durability.md gives the guarantees, and docs/reference/formats.md the bytes.
package store

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

const (
	defaultLogFactor = 4 // so snapshots take a fifth of what is written
	largestLogFactor = 1000
)

// Options configure a store.
type Options struct {
	Dir string
	// SyncAlways holds each change's reply until it is on disk. Otherwise power loss may cost a second of changes.
	SyncAlways bool
	// LogFactor is how many times the tables' bytes the log holds before a snapshot replaces it. 0 means 4.
	LogFactor int
	// Logger may be nil.
	Logger *slog.Logger
}

// tuning holds the intervals and sizes that tests scale down.
type tuning struct {
	maxLag       time.Duration // how far the disk may be behind acknowledged changes; the log is synced twice as often
	syncBytes    int64         // a file is synced early once this much has been written to it
	segmentBytes int64         // a new segment is started once the current one has this much
	slack        int64         // see budget
}

var defaultTuning = tuning{maxLag: time.Second, syncBytes: 32 << 20, segmentBytes: 256 << 20, slack: 128 << 20}

// Store is an open data directory.
type Store struct {
	dir    directory
	lock   io.Closer
	engine *graph.Engine
	logger *slog.Logger
	tuning tuning
	log    *changeLog
	budget *budget
	staged stagedFiles

	syncAlways bool
	backlog    chan struct{}              // notified after each syncBytes of records, to have them synced early
	requests   chan chan<- snapshotResult // to snapshotLoop
	closing    <-chan struct{}
	close      func() error

	// After Open, only snapshotLoop changes these. It holds mu to change the first two, which Inspect reads.
	mu                 sync.Mutex
	snapshot           header // of the newest snapshot
	stats              inspect.Store
	snapshotTableBytes int64 // the engine's size when that snapshot was taken
	lastCut            int64 // the segment that the last snapshot started, whether or not it succeeded
}

// Open locks the directory, making it if need be, restores its state into engine, which must be new and get
// no traffic meanwhile, and becomes the engine's journal. After a failure the engine is good only for Close.
func Open(ctx context.Context, engine *graph.Engine, options Options) (*Store, error) {
	if options.Dir == "" {
		return nil, fault.Invalid.Errorf("the data directory's path is empty")
	}
	return open(ctx, engine, disk(options.Dir), options, defaultTuning)
}

func open(ctx context.Context, engine *graph.Engine, dir directory, options Options, tuning tuning) (*Store, error) {
	if options.LogFactor < 0 || options.LogFactor > largestLogFactor {
		return nil, fault.Invalid.Errorf("the log factor is %d, want 1 to %d", options.LogFactor, largestLogFactor)
	}
	s := &Store{
		dir: dir, engine: engine, tuning: tuning, log: newLog(dir),
		logger:     cmp.Or(options.Logger, slog.New(slog.DiscardHandler)),
		budget:     newBudget(int64(cmp.Or(options.LogFactor, defaultLogFactor)), tuning.slack),
		syncAlways: options.SyncAlways, backlog: make(chan struct{}, 1), requests: make(chan chan<- snapshotResult),
	}
	var err error
	if s.lock, err = dir.Lock(); err == nil {
		if err = s.load(ctx); err != nil {
			s.lock.Close()
		}
	}
	if err != nil {
		return nil, diskFault("cannot open the data directory "+dir.Path(""), err)
	}
	s.start()
	return s, nil
}

// load replays the directory into the engine, and then repairs it and opens the log. It changes no file until the
// engine has accepted all that was replayed, so a refused or interrupted start-up leaves the directory as it was.
func (s *Store) load(ctx context.Context) error {
	began := time.Now()
	r, err := restore(ctx, s.dir, s.engine, s.logger)
	if err != nil {
		return err
	}
	if err := s.engine.Resume(s); err != nil {
		return err
	}
	if err := r.reopen(s.log, s.logger); err != nil {
		return err
	}
	s.snapshot, s.snapshotTableBytes, s.staged.files = r.snapshot, r.snapshotTableBytes, r.staged
	s.budget.setLimits(s.snapshot.start, s.engine.Bytes())
	if r.marker == nil { // nothing says how much of the log there was
		s.engine.Rewound()
	}
	if r.progress.total > 0 {
		s.logger.Info("restored", "bytes", r.progress.done, "seconds", time.Since(began).Seconds())
	}
	return nil
}

func (s *Store) start() {
	ctx, stop := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	workers.Go(func() { s.syncLoop(ctx) })
	workers.Go(func() { s.snapshotLoop(ctx) })
	s.closing = ctx.Done()
	s.engine.StartClocks()
	s.close = sync.OnceValue(func() error {
		stop()
		workers.Wait()
		defer s.lock.Close()
		return s.log.close()
	})
}

// syncLoop syncs the log, starts new segments, and stops the engine if the log fails.
func (s *Store) syncLoop(ctx context.Context) {
	ticker := time.NewTicker(s.tuning.maxLag / 2)
	defer ticker.Stop()
	var rotatedAt int64
	for {
		var err error
		select {
		case <-ctx.Done():
			return
		case <-s.log.failed.Done():
			err = s.log.err()
		case <-ticker.C:
			err = s.log.flush()
		case <-s.backlog:
			err = s.Sync()
		}
		if err != nil {
			s.engine.Stop(err)
			return
		}
		// After a failed rotation, try again only once more has been logged.
		if current, end := s.log.tail(); current.size >= s.tuning.segmentBytes && end > rotatedAt {
			rotatedAt = end
			if err := s.log.rotate(); err != nil {
				s.logger.Warn("cannot start a new log segment, so the current one grows", "error", err)
			}
		}
	}
}

// Snapshot returns once a snapshot that began after the call has replaced the log. Calls that wait together
// share one. If ctx ends first, a snapshot that has begun goes on. The result marshals to JSON.
func (s *Store) Snapshot(ctx context.Context) (any, error) {
	reply := make(chan snapshotResult, 1)
	select {
	case s.requests <- reply:
	case <-s.closing:
		return nil, errClosed
	case <-ctx.Done():
	}
	select {
	case result := <-reply:
		return result, result.err
	case <-ctx.Done():
		return nil, fault.Unavailable.Errorf("gave up waiting for a snapshot: %w", ctx.Err())
	}
}

// Inspect returns the store's statistics.
func (s *Store) Inspect() inspect.Store {
	s.mu.Lock()
	stats, snapshot := s.stats, s.snapshot
	s.mu.Unlock()
	stats.SnapshotBytes, stats.LogBytes, stats.Unsynced = snapshot.size, s.end()-snapshot.start+s.staged.bytes(), s.log.lag()
	return stats
}

// Close abandons any snapshot under way, syncs the log and unlocks the directory. Changes are refused from
// then on. It returns an error if an acknowledged change may not be on disk. Call it before the engine's Close.
func (s *Store) Close() error { return s.close() }
