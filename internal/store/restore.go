package store

import (
	"context"
	"log/slog"
	"math"
	"os"
	"sync"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// restorer replays a directory into an engine. It only reads.
type restorer struct {
	dir          directory
	engine       *graph.Engine
	reader       *reader
	progress     progress
	stagedReader func() *reader // which reads while the other is within a record

	sizes  map[string]int64 // of the snapshot, the segments and the staged files
	newest int64            // the highest segment number, or 0
	dirID  int64            // 0 until a file has given it

	marker             *header // nil if there is no marker
	markerCopy         int64   // which of its copies was read
	snapshot           header  // its size is 0 if there is no snapshot
	snapshotTableBytes int64

	removals removals
	staged   map[string]stagedFile // those that were replayed

	end    int64          // the position after the last record replayed
	valid  []validSegment // the part of the log that was replayed
	logErr *fileError     // what stopped the replay before the end of the log, or nil
}

// validSegment is the leading part of a segment that holds valid records.
type validSegment struct {
	number   int64
	size     int64
	unsynced int64 // the offset from which it is not known to be on disk
}

// fileError is an offset in a file, with the error that was met there, if any.
type fileError struct {
	name   string
	offset int64
	err    error
}

// restore replays the snapshot and then the log, up to its first corruption. It fails unless what it replayed
// includes every change that had reached the disk.
func restore(ctx context.Context, dir directory, engine *graph.Engine, logger *slog.Logger) (*restorer, error) {
	r := &restorer{dir: dir, engine: engine, reader: newReader(), snapshot: header{segment: 1}, removals: removals{}}
	r.progress, r.staged = progress{logger: logger, last: time.Now()}, map[string]stagedFile{}
	r.stagedReader = sync.OnceValue(newReader)
	if err := r.findFiles(); err != nil {
		return nil, err
	}
	if r.progress.total > 0 {
		logger.Info("restoring", "dir", dir.Path(""), "total_bytes", r.progress.total)
	}
	if _, found := r.sizes[snapshotName]; found {
		if at := r.replaySnapshot(ctx); at.err != nil {
			return nil, r.startupError(at, false)
		}
		r.snapshotTableBytes = max(r.snapshotTableBytes, engine.Bytes())
	} else {
		r.findRemovals(ctx)
	}
	r.logErr = r.replayLog(ctx)
	return r, r.checkLogEnd()
}

// findFiles gets the sizes of the snapshot and the log's files, and reads the marker.
func (r *restorer) findFiles() error {
	names, err := r.dir.List()
	if err != nil {
		return err
	}
	r.sizes = map[string]int64{}
	for _, name := range names {
		number, isSegment := segmentNumber(name)
		_, isStaged := stagedNumber(name)
		switch {
		case name == markerName:
			err = withFile(r.dir, name, os.O_RDONLY, func(f file) (err error) {
				r.marker = new(header)
				*r.marker, r.markerCopy, err = readMarker(f)
				return err
			})
		case isSegment || isStaged || name == snapshotName:
			err = withFile(r.dir, name, os.O_RDONLY, func(f file) (err error) {
				r.sizes[name], err = f.Size()
				r.progress.total += r.sizes[name]
				return err
			})
		}
		if err != nil {
			return r.startupError(&fileError{name, 0, err}, true)
		}
		if isSegment {
			r.newest = max(r.newest, number)
		}
	}
	return nil
}

func (r *restorer) replaySnapshot(ctx context.Context) *fileError {
	at := &fileError{name: snapshotName}
	at.err = withFile(r.dir, snapshotName, os.O_RDONLY, func(f file) (err error) {
		if r.snapshot, err = readHeader(f, 0, snapshotMagic); err != nil {
			return err
		}
		r.dirID = r.snapshot.dirID
		if size := r.sizes[snapshotName]; size != r.snapshot.size {
			at.offset = min(size, r.snapshot.size)
			return corruptf("the file has %d bytes, want %d", size, r.snapshot.size)
		}
		r.findRemovals(ctx) // which needs the header, to know where the log starts
		return r.replayRecords(ctx, f, at, 0)
	})
	return at
}

// replayLog replays the segments in order. It stops at the first error and returns it, or else returns nil.
func (r *restorer) replayLog(ctx context.Context) *fileError {
	r.end = r.snapshot.start
	// The marker and the snapshot each name a segment that must exist, even if it is not among the files.
	last := r.newest
	if r.marker != nil {
		last = max(last, r.marker.segment)
	}
	if r.snapshot.size > 0 {
		last = max(last, r.snapshot.segment)
	}
	for number := r.snapshot.segment; number <= last; number++ {
		if at := r.replaySegment(ctx, number); at.err != nil {
			return at
		}
	}
	return nil
}

func (r *restorer) replaySegment(ctx context.Context, number int64) *fileError {
	at := &fileError{name: segmentName(number)}
	if _, found := r.sizes[at.name]; !found {
		at.err = corruption("the file is missing")
		if number == 1 && r.snapshot.size == 0 {
			at.err = corruptf("the file is missing, and there is no %s to take its place", snapshotName)
		}
		return at
	}
	at.err = withFile(r.dir, at.name, os.O_RDONLY, func(f file) error {
		if err := r.checkSegment(f, number); err != nil {
			return err
		}
		start := r.end
		err := r.replayRecords(ctx, f, at, start)
		r.end += at.offset - headerSize
		unsynced := min(headerSize+max(0, r.synced()-start), at.offset)
		r.valid = append(r.valid, validSegment{number: number, size: at.offset, unsynced: unsynced})
		return err
	})
	return at
}

func (r *restorer) checkSegment(f file, number int64) error {
	h, err := readHeader(f, 0, segmentMagic)
	switch {
	case err != nil:
		return err
	case r.dirID != 0 && h.dirID != r.dirID:
		return corruption("the file is from another data directory")
	case h.segment != number:
		return corruptf("the file holds segment %d", h.segment)
	}
	r.dirID = h.dirID
	return nil
}

// replayRecords replays f, the file that at names, whose first record must be at position.
// It moves at.offset past each record that it replays.
func (r *restorer) replayRecords(ctx context.Context, f file, at *fileError, position int64) error {
	size := r.sizes[at.name]
	r.reader.open(f, size)
	for at.offset = headerSize; at.offset < size; {
		if err := interrupted(ctx); err != nil {
			return err
		}
		set, length, err := r.reader.next(position + at.offset - headerSize)
		if err != nil {
			return err
		}
		if at.name != snapshotName {
			err = r.replayLogged(ctx, set, position+at.offset-headerSize)
		} else {
			if r.removals.leaveOut(set, inSnapshot) {
				r.snapshotTableBytes = math.MaxInt64 // more than is left, so that a new snapshot gives the disk space back
			}
			err = r.engine.Replay(set)
		}
		if err != nil {
			return err
		}
		at.offset += length
		r.progress.add(length)
	}
	return nil
}

// replayLogged applies the log's record at a position, and then its staged file if it has one.
func (r *restorer) replayLogged(ctx context.Context, set *effect.Set, position int64) error {
	reference := takeReference(set)
	if err := r.checkStaged(ctx, reference, position); err != nil {
		return err
	}
	r.removals.leaveOut(set, position)
	if err := r.engine.Replay(set); err != nil || reference == nil {
		return err
	}
	return r.replayStaged(ctx, reference, position)
}

func interrupted(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return fault.Unavailable.Errorf("restoring was interrupted: %w", err)
	}
	return nil
}

// synced returns the position up to which the log is known to have been on disk.
func (r *restorer) synced() int64 {
	if r.marker == nil {
		return r.snapshot.synced
	}
	return max(r.snapshot.synced, r.marker.synced)
}

// progress logs how far a restore has come, once a second.
type progress struct {
	logger      *slog.Logger
	done, total int64
	last        time.Time
}

func (p *progress) add(bytes int64) {
	p.done += bytes
	if time.Since(p.last) >= time.Second {
		p.last = time.Now()
		p.logger.Info("restoring", "percent", 100*p.done/p.total, "bytes", p.done, "total_bytes", p.total)
	}
}
