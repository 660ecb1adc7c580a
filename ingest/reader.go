package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/segmentio/kafka-go"
)

const (
	// recheckAfter is the longest time between fetches in which a topic with no id is assumed not to have been replaced.
	recheckAfter = time.Second
	// minFetchBytes is the least that a reader asks for, however often it is throttled.
	minFetchBytes = 16 << 10
	// maxThrottled is how long a broker may withhold every fetch before that is an error.
	maxThrottled = time.Minute
)

// errReplaced stops a source: its offsets no longer mean what they did.
var errReplaced = errors.New("the topic was deleted and made again, or has lost its newest records. " +
	"To read it afresh, run `replayring rewind SOURCE --offset earliest`")

// reader fetches one partition's log in order, ahead of what has been committed.
//
// Kafka reuses offsets in two cases, and reading on would then silently skip records. A topic that is deleted and
// made again has a new id, which stops the reader. An unclean election cuts the log short under a new leader epoch,
// and the reader goes back to the cut. Each fetch names the id and the epoch, so neither can change unnoticed.
// For brokers and stored positions that have neither, the reader also fetches its last record again and compares it.
type reader struct {
	client    *client
	partition int32
	maxValue  int
	at        position

	leader     *leader   // nil at the start and after an error
	verifiedAt time.Time // when a fetch from that leader last succeeded, or zero
	byID       bool      // that fetch named the topic by its id
	bytes      int32     // how much to ask for; 0 for fetchBytes
}

// read returns the next messages, which may be none. It may be called again after any error but errReplaced.
func (r *reader) read(ctx context.Context) (f *fetchResult, err error) {
	if r.leader == nil || !r.byID && r.mustRecheck() {
		f, err = r.findLeader(ctx)
	}
	if f == nil && err == nil {
		f, err = r.readOn(ctx)
	}
	if err != nil {
		r.leader = nil
		return nil, err
	}
	if n := len(f.messages); n > 0 {
		r.at = f.messages[n-1].after()
	}
	return f, nil
}

// findLeader gets new metadata, and checks the position against it. It returns a result only if the position must move.
func (r *reader) findLeader(ctx context.Context) (_ *fetchResult, err error) {
	r.verifiedAt = time.Time{}
	cluster := r.client.describe(ctx, time.Now())
	// The topic comes first, since a new one may not have this partition at all.
	if t, _ := cluster.topic(r.client.topic); r.at.TopicID.known() && topicID(t.TopicID).known() && t.TopicID != r.at.TopicID {
		return nil, fmt.Errorf("its id is %v, and was %v: %w", topicID(t.TopicID), r.at.TopicID, errReplaced)
	}
	if r.leader, err = cluster.leader(r.client.topic, r.partition); err != nil {
		return nil, err
	}
	return r.checkLeaderEpoch(ctx)
}

func (r *reader) mustRecheck() bool {
	return r.verifiedAt.IsZero() || !r.byID && time.Since(r.verifiedAt) > recheckAfter
}

func (r *reader) readOn(ctx context.Context) (*fetchResult, error) {
	wait := fetchWait
	if r.mustRecheck() {
		wait = 0 // so that the status is soon up to date
	}
	f, err := r.fetch(ctx, fetchParams{
		offset: r.at.Next, isolation: readCommitted, wait: wait, bytes: fetchBytes,
		maxValue: r.maxValue, maxBatch: r.maxBatch(), maxCost: maxFetchCost,
	})
	if errors.Is(err, kafka.OffsetOutOfRange) {
		return r.outOfRange(ctx)
	} else if err != nil {
		return nil, err
	}
	// Check after the fetch. Before it, a new log could be too short to compare, and then grow past our offset.
	if r.mustRecheck() {
		if err := r.checkSameLog(ctx, f.end); err != nil {
			f.release()
			return nil, err
		}
	}
	r.verifiedAt, r.byID = time.Now(), f.byID
	r.complete(f)
	return f, nil
}

// fetch asks again for as long as it is throttled, and the pool spaces the requests. A broker withholds a whole reply
// that would exceed the quota, so a large one might never pass. The size therefore halves, and grows back slowly.
func (r *reader) fetch(ctx context.Context, q fetchParams) (*fetchResult, error) {
	for began := time.Now(); ; {
		r.bytes = cmp.Or(r.bytes, fetchBytes)
		q.bytes = min(q.bytes, r.bytes)
		f, err := r.client.fetch(ctx, r.leader, q)
		if !errors.Is(err, errThrottled) {
			r.bytes = min(r.bytes+r.bytes/4, fetchBytes)
			return f, err
		}
		if r.bytes == minFetchBytes && time.Since(began) > maxThrottled {
			return nil, err
		}
		r.bytes = max(r.bytes/2, minFetchBytes)
	}
}

// complete gives the messages what their positions need from before the fetch: the lineage, and for a jump over no
// record the last fingerprint. With no messages, it adds a jump if the position has just gained its topic id.
func (r *reader) complete(f *fetchResult) {
	current := &lineage{cmp.Or(r.leader.topicID, r.at.TopicID), r.at.LeaderEpoch}
	last := func(i int) fingerprint { // of the last record before message i
		if i == 0 {
			return r.at.Last
		}
		return f.messages[i-1].fingerprint()
	}
	next := r.at.Next
	for i := range f.messages {
		m := &f.messages[i]
		if span := current.LeaderEpoch.including(m.epoch, next, m.offset+1); span != current.LeaderEpoch {
			current = &lineage{current.TopicID, span}
		}
		if m.jump != nil && m.jump.unreadable == 0 {
			m.jump.last = last(i)
		}
		m.lineage, next = current, m.offset+1
	}
	if len(f.messages) == 0 && *current != r.at.lineage {
		f.messages = append(f.messages, jumpToPosition(position{r.at.Next, r.at.Last, *current}, jump{}))
	}
}

// locate returns the position of kafka.FirstOffset, of kafka.LastOffset as far as it is committed, or of a time in
// Unix milliseconds: the first record that is not older, or else the end. It does not move the reader.
func (r *reader) locate(ctx context.Context, which int64) (position, error) {
	l, err := r.client.leader(ctx, r.client.topic, r.partition, time.Now())
	if err != nil {
		return position{}, err
	}
	// For a time, the end is found first, so that it is not past a record that arrives in between.
	end, err := r.client.listPosition(ctx, l, min(which, kafka.LastOffset), readCommitted)
	if err != nil || which < 0 {
		return end, err
	}
	found, err := r.client.listPosition(ctx, l, which, readCommitted)
	if found.Next < 0 {
		return end, err
	}
	return found, err
}

func (r *reader) maxBatch() int { return min(r.maxValue, math.MaxInt32) + maxFetchCost }

// checkSameLog returns errReplaced if the offset of the last record read now holds a different record. If it holds
// none, retention or compaction may have removed it, and that is no error. end is the high watermark.
func (r *reader) checkSameLog(ctx context.Context, end int64) error {
	last := r.at.Last
	if last.Offset < 0 {
		return nil
	}
	if last.Offset >= end {
		return kafka.OffsetNotAvailable // try again once the high watermark has passed it
	}
	f, err := r.fetch(ctx, fetchParams{offset: last.Offset, isolation: readUncommitted, bytes: 1, maxBatch: r.maxBatch(), maxCost: 1})
	if errors.Is(err, kafka.OffsetOutOfRange) {
		return nil
	} else if err != nil {
		return err
	}
	defer f.release()
	if len(f.messages) > 0 && f.messages[0].jump == nil && f.messages[0].offset == last.Offset && f.messages[0].fingerprint() != last {
		return fmt.Errorf("the record at offset %d is not the one that was read there: %w", last.Offset, errReplaced)
	}
	return nil
}

// outOfRange handles a position outside the log. If retention has passed it, the result jumps to the oldest record
// left. If it is beyond the end, the log is not the one that was read.
func (r *reader) outOfRange(ctx context.Context) (*fetchResult, error) {
	first, err := r.client.listPosition(ctx, r.leader, kafka.FirstOffset, readUncommitted)
	if err != nil {
		return nil, err
	}
	end, err := r.client.listPosition(ctx, r.leader, kafka.LastOffset, readUncommitted)
	switch {
	case err != nil:
		return nil, err
	case r.at.Next < first.Next:
		return newFetchResult(first.Next, end.Next, jumpToPosition(first, jump{gap: true, lost: first.Next - r.at.Next})), nil
	case r.at.Next > end.Next:
		return nil, fmt.Errorf("the next offset to read is %d, but the log ends at %d: %w", r.at.Next, end.Next, errReplaced)
	}
	return nil, kafka.OffsetNotAvailable // the log has changed since the fetch
}
