package store

import (
	"errors"

	"github.com/replayring/replayring/internal/fault"
)

// checkLogEnd decides whether start-up may go on from where the replay stopped.
//
// A crash can corrupt only what had not been synced. So corruption past the synced position is a torn tail, which
// reopen cuts off. Corruption before it is damage: going on would silently lose changes that were durable.
func (r *restorer) checkLogEnd() error {
	if r.logErr != nil && !isCorrupt(r.logErr.err) {
		return r.startupError(r.logErr, false)
	}
	if r.marker != nil && len(r.valid) > 0 && r.marker.dirID != r.dirID {
		return r.startupError(&fileError{markerName, 0, corruption("the file is from another data directory")}, true)
	}
	// What was replayed is a consistent state if it includes all the log that the snapshot needs.
	usable := r.end >= r.snapshot.synced && (len(r.valid) > 0 || r.snapshot.size > 0)
	if r.end < r.synced() {
		return r.startupError(r.locateLoss(), usable)
	}
	// A segment gets its name only when its header is on disk, so no crash explains corruption at offset 0.
	// It is accepted only if the user has deleted the marker, to give up the rest of the log.
	if r.logErr != nil && r.logErr.offset == 0 && (r.marker != nil || !usable) {
		return r.startupError(r.logErr, usable)
	}
	return nil
}

// locateLoss returns the place to report when the log ends before the synced position. That is usually where the
// replay stopped. But a segment that was cut short between two records reads without error. That shows only as
// an early end of the log, or as a next segment that starts too far on, and then the short segment is reported.
func (r *restorer) locateLoss() *fileError {
	var skipped wrongPosition
	if r.logErr != nil && (r.logErr.offset != headerSize || !errors.As(r.logErr.err, &skipped)) {
		return r.logErr
	}
	valid, missing := r.valid, r.synced()-r.end
	if r.logErr != nil {
		if skipped.found < skipped.want || len(valid) == 1 {
			return r.logErr
		}
		valid, missing = valid[:len(valid)-1], skipped.found-skipped.want
	}
	last := valid[len(valid)-1]
	return &fileError{segmentName(last.number), last.size, corruptf("the log lacks %d bytes of records here", missing)}
}

// startupError explains why start-up stops, and what to do. usable says that what was replayed before the
// corruption is a consistent state, so the user may choose to start from it.
func (r *restorer) startupError(at *fileError, usable bool) error {
	path := r.dir.Path(at.name)
	if !isCorrupt(at.err) {
		return fault.CodeOf(at.err).Errorf("%s, offset %d: %w", path, at.offset, at.err)
	}
	advice := "No consistent state is left without it: restore a backup, or move the directory aside to start empty"
	switch {
	case at.name == markerName:
		advice = "It holds no data: copy the directory for safety, delete " + path + " and start again"
	case usable:
		advice = "Restore a backup, or give up the changes logged from there on: copy the directory for safety, " +
			"delete " + r.dir.Path(markerName) + " and start again"
	}
	return fault.Invalid.Errorf("%s is damaged at offset %d: %w. Nothing was changed. %s", path, at.offset, at.err, advice)
}
