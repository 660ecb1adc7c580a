package ingest

import (
	"cmp"
	"maps"
	"slices"
)

// This file decides whether a record's rows may continue those that a table holds of their streams.
//
// A table with episodes links each row to the previous one of its stream. If a row between them is missing, the table
// must be told, or an n-step return or a window would span the hole. Where the source cannot know, it puts a gap:
// a needless one costs a few transitions, but a missed one gives wrong data.

const (
	// maxRejectedKeys bounds the keys of which a partition remembers a rejected record.
	maxRejectedKeys = 4096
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
	streamUse
}

// streamUse is not stored, and is zero after start-up. Every record changes it, so it changes in place.
type streamUse struct {
	seenIn, appendedIn int64 // the serial numbers of its latest record and append
	lastStep           int64 // the _step of its latest row
}

type streamState struct {
	// Where its latest record came from.
	partition int32
	writer    writerID
	keyHash   int64
	gapsSeen  int64 // that partition's gapNumbers.Latest when the stream last had a gap
	born      int64 // the earliest time of its records
	// While it is scattered, other partitions may hold rows of it with times from doubtFrom to doubtUntil.
	doubtFrom, doubtUntil int64
	flags                 streamFlags
}

// streamFlags are stored, and keep their values.
type streamFlags uint8

const (
	manyKeys       streamFlags = 1 << iota // so any rejected record may have been its own
	scattered                              // it has lately changed partition
	separated                              // its stored rows have been separated from doubtFrom on
	unverified                             // only _step vouches for its joins, since it may have rows that this server does not read
	ambiguousSteps                         // a row has had no _step, or the numbers have started again
	fullyRead                              // its joins rely on this server reading every record of the other partitions
)

func (s *streamState) is(flag streamFlags) bool { return s.flags&flag != 0 }

// formerUse undoes a change of a streamUse.
type formerUse struct {
	stream *stream
	use    streamUse
}

// beforeAppend puts gaps before the rows of the current record, in the streams that they may not continue.
func (a *attempt) beforeAppend(streams, steps []int64) {
	var gaps []int64
	a.siblings.Lock()
	defer a.siblings.Unlock()
	if a.appends++; a.serial == 0 {
		a.siblings.records++
		a.serial = a.siblings.records
		a.firstSerial = cmp.Or(a.firstSerial, a.serial)
	}
	for from, to := 0, 0; from < len(streams); from = to {
		id := streams[from]
		for to++; to < len(streams) && streams[to] == id; {
			to++
		}
		var own []int64
		if steps != nil {
			own = steps[from:to]
		}
		if !a.continues(id, own) {
			gaps = append(gaps, id)
		}
	}
	if gaps != nil {
		a.feeding.Cut(gaps)
	}
}

// continues notes that the current record has some rows of a stream, with these _steps or nil, and reports whether they
// need no gap. A record may bring the same stream more than once, and only its first rows can need one.
func (a *attempt) continues(id int64, steps []int64) bool {
	e, known := a.current, a.streams.values[id]
	s := stream{streamState: streamState{partition: e.partition.id, writer: e.writer, keyHash: e.keyHash, born: e.turn}}
	if known != nil {
		s = *known
	}
	countsOn := false                         // across a restart of its actor
	if steps != nil && s.writer != e.writer { // which may count afresh
		if countsOn = !s.is(ambiguousSteps); countsOn {
			s.born = e.turn
		}
		s.flags &^= ambiguousSteps | separated
	} else if a.startsAgain(&s, steps) {
		s.flags |= ambiguousSteps
	}
	whole := true
	if s.born = min(s.born, e.turn); s.seenIn != a.serial {
		whole = a.isOnOnePartition(id, &s.streamState, known == nil)
		whole = (s.follows(e) || countsOn) && whole && known != nil && !a.siblingHasFed(id, s.seenIn)
		if !whole || countsOn {
			s.gapsSeen = e.partition.pending.gaps.Latest
		}
		a.doubts.add(id, e.belongs)
	}
	a.doubtScattered(id, &s.streamState)
	if known != nil && known.seenIn < a.firstSerial {
		a.formerUses = append(a.formerUses, formerUse{known, known.streamUse})
	}
	if s.seenIn, s.appendedIn = a.serial, a.appends; steps != nil {
		s.lastStep = steps[len(steps)-1]
	}
	if known != nil && s.streamState == known.streamState {
		*known = s
	} else {
		a.streams.put(id, new(s))
		a.noteHome(&s)
	}
	return whole
}

// follows reports whether nothing can be missing on the record's own partition since the stream's last record.
func (s *streamState) follows(e *entry) bool {
	p, restarted := e.partition, s.writer != e.writer
	if s.keyHash != e.keyHash && !restarted {
		s.flags |= manyKeys
	}
	s.writer, s.keyHash = e.writer, e.keyHash
	gap := max(p.pending.gaps.All, int64(p.rejectedKeys.values[e.keyHash]), e.writerGap)
	if s.is(manyKeys) {
		gap = max(gap, p.pending.gaps.Rejection)
	}
	return !restarted && gap <= s.gapsSeen
}

// forgetRewound makes the streams of rewound partitions new. With no stream left, the history starts again too.
func (a *attempt) forgetRewound() {
	if len(a.rewound) == 0 {
		return
	}
	for id, s := range a.streams.values {
		if slices.Contains(a.rewound, s.partition) {
			a.streams.delete(id)
		}
	}
	if len(a.streams.values) == 0 {
		a.histories.clear()
	}
}

// trimStreams forgets streams once there are too many, an eighth more than it must. Those go first that have been idle
// for longest or, among those that have had no record since start-up, are oldest.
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
