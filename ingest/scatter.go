package ingest

import (
	"fmt"
	"math"
	"slices"

	"github.com/replayring/replayring/graph"
)

// This file is about streams whose records are, or may be, on more than one partition.

const (
	// timestampSlack is how far, in milliseconds, the timestamps of a stream's records may be out of order.
	timestampSlack = 1000
	scatterRemedy  = "so its rows are not joined across records: give all the records of a stream the same key, or its rows a _step that never starts again"
)

// isOnOnePartition reports whether no other partition can hold rows that belong before the current record's.
// It is also true if the table can tell that from each row's _step.
func (a *attempt) isOnOnePartition(id int64, s *streamState, isNew bool) bool {
	e := a.current
	isUnpinned := len(e.Key) == 0 || s.keyHash != e.keyHash && s.writer == e.writer
	if s.partition != e.partition.id {
		a.scatter(s, e, len(e.Key) == 0)
		s.partition, s.gapsSeen, s.flags = e.partition.id, e.partition.pending.gaps.Latest, s.flags&^fullyRead
	}
	wasScattered := s.is(scattered)
	if a.doubtScattered(id, s); e.Timestamp > s.doubtUntil {
		s.flags &^= scattered
	}
	if !isUnpinned || e.order == next || a.isFullyRead(s, isNew) {
		return !wasScattered || !s.is(ambiguousSteps)
	}
	if !s.is(ambiguousSteps) {
		s.flags |= unverified
		return true
	}
	if e.order != disordered { // which a writer's first record is
		a.warn(func() error {
			return fmt.Errorf("the records of stream %d have no key or different keys, and other partitions have records that this server does not read, %s", id, scatterRemedy)
		})
	}
	return false
}

// scatter notes that a stream has a record on another partition.
//
// A key moves when its topic gains partitions, so the doubt is only about the records of that time.
// Records with no key go anywhere at any time, so for them it is for good.
func (a *attempt) scatter(s *streamState, e *entry, forGood bool) {
	from, until := s.born, int64(math.MaxInt64)
	if !forGood {
		ahead := e.Timestamp - e.turn // its producer's clock, of ours
		from, until = max(from, e.turn-timestampSlack), a.history().latest()+ahead+timestampSlack
	}
	if !s.is(scattered) || from < s.doubtFrom {
		s.doubtFrom, s.flags = from, s.flags&^separated
	}
	s.doubtUntil, s.flags = max(s.doubtUntil, until), s.flags|scattered
}

// noteHome keeps keyHomes true of a stream. That may say too much, as after an undo, but never too little.
func (s *source) noteHome(of *stream) {
	if home, known := s.keyHomes[of.keyHash]; !known {
		s.keyHomes[of.keyHash] = of.partition
	} else if home != of.partition {
		s.keyHomes[of.keyHash] = severalPartitions
	}
}

const severalPartitions = -1

func (s *source) findHomes() {
	s.keyHomes = map[int64]int32{}
	for _, one := range s.streams.values {
		s.noteHome(one)
	}
}

// noteRejectedKey remembers the current record, which is rejected, if it may concern scatterRejected.
func (a *attempt) noteRejectedKey() {
	e := a.current
	if home, feeds := a.keyHomes[e.keyHash]; !feeds || home == e.partition.id {
		return
	}
	if a.noteTimestamp(e.turn, a.feeding.Now); a.rejected == nil {
		a.rejected = map[int64][]*entry{}
	}
	if same := a.rejected[e.keyHash]; !slices.ContainsFunc(same, func(o *entry) bool { return o.partition == e.partition && o.turn <= e.turn }) {
		a.rejected[e.keyHash] = append(same, e)
	}
}

// scatterRejected takes a rejected record to be of each stream that its key and writer feed on another partition.
func (a *attempt) scatterRejected() {
	if len(a.rejected) == 0 {
		return
	}
	for id, known := range a.streams.values {
		for _, e := range a.rejected[known.keyHash] {
			if s := *a.streams.values[id]; s.partition != e.partition.id {
				a.scatter(&s.streamState, e, false)
				a.doubtScattered(id, &s.streamState)
				a.streams.put(id, &s)
			}
		}
	}
}

// doubtScattered has a stream's stored rows separated, once, where _step turns out not to vouch for their joins.
func (a *attempt) doubtScattered(id int64, s *streamState) {
	from := s.doubtFrom
	switch {
	case !s.is(ambiguousSteps):
		return
	case s.is(unverified):
		from, s.flags = s.born, s.flags&^unverified
	case s.is(scattered) && !s.is(separated):
		s.flags |= separated
		a.warn(func() error {
			if s.doubtUntil < math.MaxInt64 {
				return fmt.Errorf("stream %d has changed partition, so a few seconds of its rows are not joined across records. "+
					"If that goes on, give all the records of a stream the same key", id)
			}
			return fmt.Errorf("stream %d also comes on another partition, %s", id, scatterRemedy)
		})
	default:
		return
	}
	a.doubts.add(id, graph.Interval{From: a.history().before(from), To: a.feeding.Now()})
}

// startsAgain reports whether some rows of the current record show that a stream's _steps do not count through all of it.
// Rows from different episodes could then pass for neighbours.
func (a *attempt) startsAgain(s *stream, steps []int64) bool {
	e := a.current
	if steps == nil || steps[0] == 0 && e.turn > s.born && s.seenIn != a.serial {
		return true
	}
	for i := 1; i < len(steps); i++ {
		if steps[i] <= steps[i-1] {
			return true
		}
	}
	switch s.seenIn {
	case 0:
		return false
	case a.serial: // a graph may append the same rows to several tables
		return s.appendedIn == a.appends && steps[0] <= s.lastStep
	}
	return s.partition == e.partition.id && e.order != disordered && steps[0] <= s.lastStep
}
