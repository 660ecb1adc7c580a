package store

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

var errClosed = fault.Unavailable.Errorf("the data directory is not open")

// segment is the file of the log that takes new records.
type segment struct {
	file    file
	number  int64
	size    int64
	defines bool // whether this process has logged a definition in it
}

// changeLog appends records to numbered segments. Syncs happen outside mu, so a slow disk never blocks an append.
type changeLog struct {
	dir    directory
	dirID  int64
	marker syncMarker

	switching sync.Mutex // held from creating a segment until it is current or abandoned

	mu      sync.Mutex
	open    bool
	current segment
	retired []file // earlier segments and staged files that await their last sync
	end     int64  // the position after the last record

	syncs     syncState
	failed    context.Context // ends when the log fails, with the failure as its cause
	setFailed context.CancelCauseFunc
}

func newLog(dir directory) *changeLog {
	l := &changeLog{dir: dir}
	l.failed, l.setFailed = context.WithCancelCause(context.Background())
	l.syncs.done.L = &l.syncs.mu
	return l
}

// begin opens the log for records. All that comes before end must be on disk.
func (l *changeLog) begin(dirID int64, current segment, end int64) {
	l.syncs.mu.Lock()
	l.syncs.position, l.syncs.asOf = end, time.Now()
	l.syncs.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dirID, l.current, l.end, l.open = dirID, current, end, true
}

// append writes set, and returns the positions before and after it. A failure leaves no record.
// On success it takes over the staged file, unless that is nil, to sync it with the record and then close it.
func (l *changeLog) append(set *effect.Set, staged file) (from, to int64, err error) {
	r := encode(set)
	defer r.release()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.open {
		return 0, 0, errClosed
	}
	if err := l.err(); err != nil {
		return 0, 0, err
	}
	if err := l.current.file.Write(l.current.size, r.at(l.end)...); err != nil {
		if undoErr := l.current.file.Truncate(l.current.size); undoErr != nil {
			return 0, 0, l.fail("removing a partly written record", errors.Join(err, undoErr))
		}
		return 0, 0, diskFault("the change could not be logged, so it was not made", err)
	}
	l.current.size += r.size
	l.current.defines = l.current.defines || len(set.Definitions) > 0
	if staged != nil {
		l.retired = append(l.retired, staged)
	}
	l.end += r.size
	return l.end - r.size, l.end, nil
}

// usable returns why the log would refuse any record, if it would.
func (l *changeLog) usable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.open {
		return errClosed
	}
	return l.err()
}

// tail returns the current segment and the position after the last record.
func (l *changeLog) tail() (segment, int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current, l.end
}

// rotation is a segment that is ready to become the current one. There is at most one at a time.
// Creating it needs syncs and switching to it does not, so a snapshot can switch while it has all runs paused.
type rotation struct {
	log   *changeLog
	next  segment
	ended bool
}

// prepare creates the next segment while appends go on. The caller must commit or abandon the rotation.
func (l *changeLog) prepare() (*rotation, error) {
	l.switching.Lock()
	current, _ := l.tail()
	next := segment{number: current.number + 1, size: headerSize}
	err := l.err()
	if err == nil {
		err = createSegment(l.dir, l.dirID, next.number)
	}
	if err == nil {
		err = l.syncDirectory()
	}
	if err == nil {
		next.file, err = l.dir.Open(segmentName(next.number), os.O_WRONLY)
	}
	r := &rotation{log: l, next: next}
	if err != nil {
		r.abandon()
		return nil, err
	}
	return r, nil
}

func createSegment(dir directory, dirID, number int64) error {
	return writeAtomically(dir, segmentName(number), func(f file) error {
		return f.Write(0, header{dirID: dirID, segment: number}.encode(segmentMagic))
	})
}

// commit switches to the new segment, and returns the position at which it starts.
func (r *rotation) commit() int64 {
	l := r.log
	defer l.switching.Unlock()
	r.ended = true
	l.mu.Lock()
	defer l.mu.Unlock()
	l.retired = append(l.retired, l.current.file)
	l.current = r.next
	return l.end
}

// abandon does nothing after commit. Otherwise it removes the new segment.
func (r *rotation) abandon() {
	if r.ended {
		return
	}
	defer r.log.switching.Unlock()
	if r.ended = true; r.next.file != nil {
		r.next.file.Close()
	}
	_ = r.log.dir.Remove(segmentName(r.next.number)) // if it stays, it is empty, and the next rotation replaces it
}

func (l *changeLog) rotate() error {
	r, err := l.prepare()
	if err == nil {
		r.commit()
	}
	return err
}

// close refuses further records, and syncs the ones it has. No rotation may be under way.
func (l *changeLog) close() error {
	l.mu.Lock()
	l.open = false
	l.mu.Unlock()
	err := l.flush()
	l.awaitSync()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range append(l.retired, l.current.file, l.marker.file) {
		f.Close() // nothing is left to lose: it is synced, or err says that it isn't
	}
	return err
}
