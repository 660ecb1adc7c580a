package ingest

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/replayring/replayring/graph"
)

// This file decides whether a record's rows may continue those that a table holds of their streams.
//
// A table with episodes links each row to the previous one of its stream. If a row between them is missing, the table
// must be told, or an n-step return or a window would span the hole. Where the source cannot know, it puts a gap:
// a needless one costs a few transitions, but a missed one gives wrong data.

const (
	// maxRejectedKeys bounds the keys of which a partition remembers a rejected record.
	maxRejectedKeys = 4096
	// timestampSlack is how far, in milliseconds, the timestamps of a stream's records may be out of order.
	timestampSlack = int64(time.Second / time.Millisecond)
)

// gapNumbers number the gaps of a partition. A record that cannot be read does not say which streams it held,
// so a stream learns of a gap when its next rows come, by comparing numbers.
type gapNumbers struct {
	Latest    int64 `json:"latest"`
	All       int64 `json:"all"`       // the latest in all its streams
	Rejection int64 `json:"rejection"` // the latest of any rejected record
}

func (g *gapNumbers) add() int64 {
	g.Latest++
	return g.Latest
}

// gapNumber is one of those, in a ledger.
type gapNumber int64

// noteRejection puts a gap in the streams that a rejected record's key may feed.
func (p *partition) noteRejection(e *entry) {
	gaps := &p.pending.gaps
	gaps.Rejection = gaps.add()
	if e.ReadErr != nil || len(p.rejectedKeys.values) >= maxRejectedKeys { // without its headers, it may be any writer's
		gaps.All = gaps.Latest
		p.rejectedKeys.clear()
	} else {
		p.rejectedKeys.put(e.keyHash, gapNumber(gaps.Latest))
	}
}

// stream is what a source remembers of a stream that it has fed.
type stream struct {
	streamState
	// These are serial numbers of records. They are not stored, and an undo may leave them.
	seenIn, zeroIn int64
}

type streamState struct {
	// Where its latest record came from.
	partition int32
	writer    writerID
	keyHash   int64
	gapsSeen  int64 // that partition's gapNumbers.Latest when the stream last had a gap
	born      int64 // the timestamp of its first record
	// While it is scattered, other partitions may hold rows of it with timestamps from doubtFrom to doubtUntil.
	doubtFrom, doubtUntil int64
	flags                 streamFlags
}

// streamFlags are stored, and keep their values.
type streamFlags uint8

const (
	manyKeys       streamFlags = 1 << iota // so any rejected record may have been its own
	scattered                              // it has lately changed partition
	separated                              // its stored rows have been separated from doubtFrom on
	sawStepZero                            // a row of it has had the _step 0
	ambiguousSteps                         // a row has had no _step, or the numbers have started again
)

func (s *streamState) is(flag streamFlags) bool { return s.flags&flag != 0 }

// beforeAppend puts gaps before the rows of the current record, in the streams that they may not continue.
func (a *attempt) beforeAppend(streams, steps []int64) {
	var gaps []int64
	for i, id := range streams {
		zero := steps != nil && steps[i] == 0
		if i > 0 && id == streams[i-1] && !zero {
			continue
		}
		if !a.continues(id, steps != nil, zero) {
			gaps = append(gaps, id)
		}
	}
	if gaps != nil {
		a.feeding.Cut(gaps)
	}
}

// continues notes that the current record has a row of a stream, and reports whether that needs no gap.
func (a *attempt) continues(id int64, hasStep, zero bool) bool {
	e, known := a.current, a.streams.values[id]
	var s stream
	if known == nil {
		s.streamState = streamState{partition: e.partition.id, writer: e.writer, keyHash: e.keyHash, born: e.Timestamp}
	} else if s = *known; s.seenIn == a.serial && !zero {
		return true
	}
	if !hasStep || zero && s.is(sawStepZero) && s.zeroIn != a.serial {
		s.flags |= ambiguousSteps
	}
	if zero {
		s.flags, s.zeroIn = s.flags|sawStepZero, a.serial
	}
	whole := a.isOnOnePartition(id, &s.streamState)
	if whole = s.follows(e) && whole && known != nil; !whole {
		s.gapsSeen = e.partition.pending.gaps.Latest
	}
	if s.seenIn = a.serial; known != nil && s.streamState == known.streamState {
		*known = s
	} else {
		a.streams.put(id, new(s))
	}
	return whole
}

// follows reports whether nothing can be missing on the record's own partition since the stream's last record.
func (s *streamState) follows(e *entry) bool {
	p := e.partition
	if s.writer != e.writer { // its actor has restarted
		s.writer, s.keyHash = e.writer, e.keyHash
		return false
	}
	if s.keyHash != e.keyHash {
		s.flags |= manyKeys
	}
	gap := max(p.pending.gaps.All, int64(p.rejectedKeys.values[e.keyHash]), e.writerGap)
	if s.is(manyKeys) {
		gap = max(gap, p.pending.gaps.Rejection)
	}
	return gap <= s.gapsSeen
}

// isOnOnePartition reports whether no other partition can hold rows that belong before the current record's.
// It is also true if the table can tell that from each row's _step. Otherwise it has stored rows separated as needed.
func (a *attempt) isOnOnePartition(id int64, s *streamState) bool {
	e := a.current
	wasScattered := s.is(scattered)
	if s.partition != e.partition.id {
		a.scatter(s)
	}
	if s.is(scattered) && s.is(ambiguousSteps) && !s.is(separated) {
		s.flags |= separated
		a.doubts = append(a.doubts, graph.Doubt{Stream: id, From: a.history().before(s.doubtFrom), To: a.feeding.Now()})
		a.warn(func() error {
			return fmt.Errorf("stream %d also comes on another partition, so its rows are not joined across records: "+
				"give all the records of a stream the same key, or its rows a _step that never starts again", id)
		})
	}
	if s.is(scattered) && e.Timestamp > s.doubtUntil {
		s.flags &^= scattered
	}
	switch {
	case !s.is(ambiguousSteps):
		return true
	case wasScattered || s.is(scattered):
		return false
	case len(e.Key) == 0 && e.order != next && !a.readsAll.Load():
		a.warn(func() error {
			return fmt.Errorf("the records of stream %d have no key, and this server does not read every partition, so its rows are not "+
				"joined across records: give all the records of a stream the same key, or its rows a _step that never starts again", id)
		})
		return false
	}
	return true
}

// scatter notes that the current record has brought a stream to another partition.
//
// A key moves when its topic gains partitions, so the doubt is only about the records of that time.
// Records with no key go anywhere at any time.
func (a *attempt) scatter(s *streamState) {
	e := a.current
	from, until := s.born, int64(math.MaxInt64)
	if len(e.Key) > 0 {
		from, until = max(from, e.Timestamp-timestampSlack), a.history().latest()+timestampSlack
	}
	if !s.is(scattered) || from < s.doubtFrom {
		s.doubtFrom, s.flags = from, s.flags&^separated
	}
	s.partition, s.gapsSeen = e.partition.id, e.partition.pending.gaps.Latest
	s.doubtUntil, s.flags = max(s.doubtUntil, until), s.flags|scattered
}

// writerOnPartition names the streams that a writer feeds through one partition.
type writerOnPartition struct {
	partition int32
	writer    writerID
}

// separate puts gaps between the stored rows whose joins the attempt's records have put in doubt.
func (a *attempt) separate() {
	if len(a.writerDoubts) > 0 {
		for id, s := range a.streams.values {
			for _, doubt := range a.writerDoubts[writerOnPartition{s.partition, s.writer}] {
				a.doubts = append(a.doubts, graph.Doubt{Stream: id, From: doubt.from, To: doubt.to})
			}
		}
	}
	a.feeding.Separate(a.doubts)
}

// trimStreams forgets the longest idle streams once there are too many, an eighth more than it must.
func (s *source) trimStreams() {
	all, most := s.streams.values, s.options.bounds.streams
	if len(all) <= most {
		return
	}
	ids := slices.SortedFunc(maps.Keys(all), func(a, b int64) int {
		return cmp.Or(cmp.Compare(all[b].seenIn, all[a].seenIn), cmp.Compare(all[b].born, all[a].born))
	})
	for _, id := range ids[most-most/8:] {
		s.streams.delete(id)
	}
}
