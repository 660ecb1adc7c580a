package broker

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

// ErrReplaced stops a source: its offsets no longer mean what they did.
var ErrReplaced = errors.New("the topic was deleted and made again, or has lost its newest records. " +
	"To read it afresh, run `replayring rewind SOURCE --offset earliest`")

// Reader fetches one partition's log in order, ahead of what has been committed.
//
// Kafka reuses offsets in two cases, and reading on would then silently skip records. A topic that is deleted and
// made again has a new id, which stops the reader. An unclean election cuts the log short under a new leader epoch,
// and the reader goes back to the cut. Each fetch names the id and the epoch, so neither can change unnoticed.
// For brokers and stored positions that have neither, the reader also fetches its last record again and compares it.
type Reader struct {
	client    *Client
	partition int32
	maxValue  int
	At        Position // where the next Read starts; the caller may set it before the first

	leader     *leader     // nil at the start and after an error
	verifiedAt time.Time   // when a fetch from that leader last succeeded, or zero
	byID       bool        // that fetch named the topic by its id
	bytes      int32       // how much to ask for; 0 for FetchBytes
	wasFull    bool        // the last result left some of its reply unread, so the next offset cannot be foreseen
	ahead      *fetchAhead // or nil
}

// NewReader returns a reader of a partition from a position on. It cuts short the values of more than maxValue bytes.
func (c *Client) NewReader(partition int32, at Position, maxValue int) *Reader {
	return &Reader{client: c, partition: partition, maxValue: maxValue, At: at}
}

// Read returns the next messages, which may be none. It may be called again after any error but ErrReplaced.
func (r *Reader) Read(ctx context.Context) (f *FetchResult, err error) {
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
	if n := len(f.Messages); n > 0 {
		r.At = f.Messages[n-1].After()
	}
	return f, nil
}

// findLeader gets new metadata, and checks the position against it. It returns a result only if the position must move.
func (r *Reader) findLeader(ctx context.Context) (_ *FetchResult, err error) {
	r.verifiedAt = time.Time{}
	cluster := r.client.describe(ctx, time.Now())
	// The topic comes first, since a new one may not have this partition at all.
	if t, _ := cluster.topic(r.client.topic); r.At.TopicID.known() && topicID(t.TopicID).known() && t.TopicID != r.At.TopicID {
		return nil, fmt.Errorf("its id is %v, and was %v: %w", topicID(t.TopicID), r.At.TopicID, ErrReplaced)
	}
	if r.leader, err = cluster.leader(r.client.topic, r.partition); err != nil {
		return nil, err
	}
	return r.checkLeaderEpoch(ctx)
}

func (r *Reader) mustRecheck() bool {
	return r.verifiedAt.IsZero() || !r.byID && time.Since(r.verifiedAt) > recheckAfter
}

func (r *Reader) readOn(ctx context.Context) (*FetchResult, error) {
	wait := FetchWait
	if r.mustRecheck() {
		wait = 0 // so that the status is soon up to date
	}
	f, err := r.fetch(ctx, fetchParams{
		offset: r.At.Next, isolation: readCommitted, wait: wait, bytes: FetchBytes, ahead: !r.mustRecheck() && !r.wasFull,
		maxValue: r.maxValue, maxBatch: r.maxBatch(), maxCost: maxFetchCost,
	})
	if errors.Is(err, kafka.OffsetOutOfRange) {
		return r.outOfRange(ctx)
	} else if err != nil {
		return nil, err
	}
	// Check after the fetch. Before it, a new log could be too short to compare, and then grow past our offset.
	if r.mustRecheck() {
		if err := r.checkSameLog(ctx, f.End); err != nil {
			f.Release()
			return nil, err
		}
	}
	r.verifiedAt, r.byID, r.wasFull = time.Now(), f.byID, f.cost >= maxFetchCost
	r.complete(f)
	return f, nil
}

// fetch asks again for as long as it is throttled, and the pool spaces the requests. A broker withholds a whole reply
// that would exceed the quota, so a large one might never pass. The size therefore halves, and grows back slowly.
func (r *Reader) fetch(ctx context.Context, q fetchParams) (*FetchResult, error) {
	for began := time.Now(); ; {
		r.bytes = cmp.Or(r.bytes, FetchBytes)
		q.bytes = min(q.bytes, r.bytes)
		reply, err := r.request(ctx, q)
		if err == nil {
			defer fetchBuffers.Put(reply.buffer)
			r.bytes = min(r.bytes+r.bytes/4, FetchBytes)
			return readBatches(reply, q)
		}
		if !errors.Is(err, errThrottled) || r.bytes == minFetchBytes && time.Since(began) > maxThrottled {
			return nil, err
		}
		r.bytes = max(r.bytes/2, minFetchBytes)
	}
}

// complete gives the messages what their positions need from before the fetch: the lineage, and for a jump over no
// record the last fingerprint. With no messages, it adds a jump if the position has just gained its topic id.
func (r *Reader) complete(f *FetchResult) {
	current := &lineage{cmp.Or(r.leader.topicID, r.At.TopicID), r.At.LeaderEpoch}
	last := func(i int) Fingerprint { // of the last record before message i
		if i == 0 {
			return r.At.Last
		}
		return f.Messages[i-1].fingerprint()
	}
	next := r.At.Next
	for i := range f.Messages {
		m := &f.Messages[i]
		if span := current.LeaderEpoch.including(m.epoch, next, m.Offset+1); span != current.LeaderEpoch {
			current = &lineage{current.TopicID, span}
		}
		if m.Jump != nil && m.Jump.Unreadable == 0 {
			m.Jump.last = last(i)
		}
		m.lineage, next = current, m.Offset+1
	}
	if len(f.Messages) == 0 && *current != r.At.lineage {
		f.Messages = append(f.Messages, JumpToPosition(Position{r.At.Next, r.At.Last, *current}, Jump{}))
	}
}

// Locate returns the position of kafka.FirstOffset, of kafka.LastOffset as far as it is committed, or of a time in
// Unix milliseconds: the first record that is not older, or else the end. It does not move the reader.
func (r *Reader) Locate(ctx context.Context, which int64) (Position, error) {
	l, err := r.client.leader(ctx, r.client.topic, r.partition, time.Now())
	if err != nil {
		return Position{}, err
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

func (r *Reader) maxBatch() int { return min(r.maxValue, math.MaxInt32) + maxFetchCost }

// checkSameLog returns ErrReplaced if the offset of the last record read now holds a different record. If it holds
// none, retention or compaction may have removed it, and that is no error. end is the high watermark.
func (r *Reader) checkSameLog(ctx context.Context, end int64) error {
	last := r.At.Last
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
	defer f.Release()
	if len(f.Messages) > 0 && f.Messages[0].Jump == nil && f.Messages[0].Offset == last.Offset && f.Messages[0].fingerprint() != last {
		return fmt.Errorf("the record at offset %d is not the one that was read there: %w", last.Offset, ErrReplaced)
	}
	return nil
}

// outOfRange handles a position outside the log. If retention has passed it, the result jumps to the oldest record
// left. If it is beyond the end, the log is not the one that was read.
func (r *Reader) outOfRange(ctx context.Context) (*FetchResult, error) {
	first, err := r.client.listPosition(ctx, r.leader, kafka.FirstOffset, readUncommitted)
	if err != nil {
		return nil, err
	}
	end, err := r.client.listPosition(ctx, r.leader, kafka.LastOffset, readUncommitted)
	switch {
	case err != nil:
		return nil, err
	case r.At.Next < first.Next:
		return newFetchResult(first.Next, end.Next, JumpToPosition(first, Jump{Gap: true, Lost: first.Next - r.At.Next})), nil
	case r.At.Next > end.Next:
		return nil, fmt.Errorf("the next offset to read is %d, but the log ends at %d: %w", r.At.Next, end.Next, ErrReplaced)
	}
	return nil, kafka.OffsetNotAvailable // the log has changed since the fetch
}
