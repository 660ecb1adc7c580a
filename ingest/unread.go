package ingest

import (
	"context"
	"time"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// This file is about records that this server never reads. A stream with no key may have rows among them, whichever
// their partition, so its joins hold only while the server reads every record of the topic.

// noPartition is an id that no partition has.
const noPartition = -1

// unreadUntil is the latest time that a partition's unread records can have, in milliseconds.
type unreadUntil int64

// noteUnread is for a jump past records of the current partition, whose times are not known.
func (a *attempt) noteUnread() {
	if e := a.current; a.target.episodes && e.Offset >= 0 {
		a.unread.put(e.partition.id, unreadUntil(time.Now().UnixMilli()))
		a.doubtFullyRead(e.partition.id)
	}
}

// boundUnread takes the current record to be no earlier than the unread ones before it.
func (a *attempt) boundUnread() {
	e := a.current
	if until, has := a.unread.values[e.partition.id]; has && e.turn < int64(until) {
		a.unread.put(e.partition.id, unreadUntil(e.turn))
	}
}

// isFullyRead reports whether every record of the other partitions is read, from the stream's previous record on.
func (a *attempt) isFullyRead(s *streamState, isNew bool) bool {
	e := a.current
	switch {
	case !a.readsAll.Load():
		return false
	case isNew || s.is(fullyRead):
		return true
	}
	if !a.hasUnreadSince(e.turn) {
		s.flags |= fullyRead
	}
	return !a.hasUnreadSince(s.born)
}

// hasUnreadSince reports whether a partition other than the current one may have unread records from some time on.
func (a *attempt) hasUnreadSince(timestamp int64) bool {
	for id, until := range a.unread.values {
		if id != a.current.partition.id && timestamp <= int64(until)+timestampSlack {
			return true
		}
	}
	return false
}

// doubtFullyRead takes back the joins that relied on reading every record, but for the streams of one partition.
func (a *attempt) doubtFullyRead(except int32) {
	a.siblings.Lock()
	defer a.siblings.Unlock()
	for id, known := range a.streams.values {
		if known.is(fullyRead) && known.partition != except {
			s := *known
			s.flags = s.flags&^fullyRead | unverified
			a.doubtScattered(id, &s.streamState)
			a.streams.put(id, &s)
		}
	}
}

// leaveUnread is for a server that starts on only some of the partitions. Nothing else may be feeding.
func (s *source) leaveUnread(ctx context.Context) {
	for _, known := range s.streams.values {
		if known.is(fullyRead) {
			p := s.partition(known.partition)
			s.feed(ctx, []*entry{p.moveTo(p.stored, broker.Jump{}, func(a *attempt) { a.doubtFullyRead(noPartition) })})
			return
		}
	}
}
