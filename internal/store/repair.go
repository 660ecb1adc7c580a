package store

import (
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
)

// reopen makes the directory hold exactly what was replayed, all of it on disk, and opens log at its end.
//
// It removes leftovers, cuts off a torn tail, syncs the segments, and only then moves the marker. In that order,
// a crash at any step leaves a directory that restores again. An existing directory needs no free space for any of
// this, so a server can start on a full disk.
func (r *restorer) reopen(log *changeLog, logger *slog.Logger) error {
	if r.dirID == 0 {
		r.dirID = 1 + rand.Int64N(math.MaxInt64)
	}
	r.warn(logger)
	// The last process may have died between renaming the snapshot and syncing the directory. Sync it now,
	// before deleting the segments that the snapshot replaced.
	if err := r.dir.Sync(); err != nil {
		return err
	}
	if err := r.removeLeftovers(); err != nil {
		return err
	}
	for _, e := range r.valid {
		if err := r.truncateAndSync(segmentName(e.number), e.size, e.unsynced); err != nil {
			return err
		}
	}
	for name, f := range r.staged {
		if f.position < r.synced() {
			continue
		}
		if err := r.truncateAndSync(name, f.size, 0); err != nil {
			return err
		}
	}
	last, err := r.lastSegment()
	if err != nil {
		return err
	}
	known := header{dirID: r.dirID, segment: last.number, synced: r.end}
	if err := r.openMarker(&log.marker, known); err != nil {
		return err
	}
	if last.file, err = r.dir.Open(segmentName(last.number), os.O_WRONLY); err != nil {
		log.marker.file.Close()
		return err
	}
	log.begin(r.dirID, last, r.end)
	return nil
}

// warn logs what the user should know before the directory is changed.
func (r *restorer) warn(logger *slog.Logger) {
	if r.marker == nil && len(r.sizes) > 0 {
		logger.Warn("the marker is missing, so the log is trusted up to its first flaw", "file", r.dir.Path(markerName))
	}
	if r.logErr == nil {
		return
	}
	cut := -r.logErr.offset
	first, _ := segmentNumber(r.logErr.name)
	for name, size := range r.sizes {
		if number, isSegment := segmentNumber(name); isSegment && number >= first {
			cut += size
		}
	}
	logger.Warn("cutting off the log's torn tail",
		"file", r.dir.Path(r.logErr.name), "offset", r.logErr.offset, "bytes", cut, "reason", r.logErr.err)
}

// removeLeftovers deletes temporary files, the segments that the snapshot replaced, and the staged files that were
// not replayed. If there is no marker, it also deletes the segments that follow the valid part of the log.
func (r *restorer) removeLeftovers() error {
	next := r.snapshot.segment + int64(len(r.valid))
	staged := stagedFiles{files: r.staged}
	err := removeWhere(r.dir, func(name string) bool {
		number, isSegment := segmentNumber(name)
		return isTemp(name) || staged.isLeftover(name) || isSegment && (number < r.snapshot.segment || number >= next && r.marker == nil)
	})
	if err != nil || r.marker == nil {
		return err
	}
	// The marker may name any of the later segments, and the next start-up would take a missing one for damage.
	// So they are kept, and truncateAndSync empties them.
	for number := next; number <= r.newest; number++ {
		r.valid = append(r.valid, validSegment{number: number, size: headerSize, unsynced: headerSize})
	}
	return nil
}

// truncateAndSync cuts a file to its valid part, and puts that on disk. It first rewrites what was not known to
// be there. After a failed sync, Linux may keep those pages in memory as if saved, and a new sync would skip them.
func (r *restorer) truncateAndSync(name string, size, unsynced int64) error {
	return withFile(r.dir, name, os.O_RDWR, func(f file) error {
		if r.sizes[name] > size {
			if err := f.Truncate(size); err != nil {
				return err
			}
		}
		buffer := make([]byte, min(size-unsynced, 1<<20))
		for offset := unsynced; offset < size; offset += int64(len(buffer)) {
			buffer = buffer[:min(int64(len(buffer)), size-offset)]
			if _, err := f.ReadAt(buffer, offset); err != nil {
				return err
			}
			if err := f.Write(offset, buffer); err != nil {
				return err
			}
		}
		return f.Sync()
	})
}

// lastSegment returns the segment that takes the next record, creating it if there is none, and syncs the directory.
func (r *restorer) lastSegment() (segment, error) {
	last := segment{number: r.snapshot.segment, size: headerSize}
	if len(r.valid) > 0 {
		e := r.valid[len(r.valid)-1]
		last = segment{number: e.number, size: e.size}
	} else if err := createSegment(r.dir, r.dirID, last.number); err != nil {
		return last, err
	}
	return last, r.dir.Sync()
}

// openMarker opens the marker, creating it if need be, and stores known in it durably.
func (r *restorer) openMarker(m *syncMarker, known header) (err error) {
	if r.marker == nil {
		if err := createMarker(r.dir, known); err != nil {
			return err
		}
		if err := r.dir.Sync(); err != nil {
			return err
		}
	}
	if m.file, err = r.dir.Open(markerName, os.O_WRONLY); err != nil {
		return err
	}
	// The copy that was read may itself be unsynced, so sync it before overwriting the other.
	m.spare, m.dirty = r.markerCopy, true
	if err = m.sync(); err == nil {
		err = m.write(known)
	}
	if err == nil {
		err = m.sync()
	}
	if err != nil {
		m.file.Close()
	}
	return err
}
