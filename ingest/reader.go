package ingest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/segmentio/kafka-go"
)

// recheckAfter is the longest pause between fetches after which the topic is assumed not to have been replaced.
const recheckAfter = time.Second

// errReplaced stops a source: its offsets no longer mean what they did.
var errReplaced = errors.New("the topic was deleted and made again, or has lost its newest records. " +
	"To read it afresh, run `replayring rewind SOURCE --offset earliest`")

// reader fetches one partition's log in order, ahead of what has been committed.
//
// A topic that is deleted and made again reuses its offsets, so reading on would silently skip its first records.
// To notice that, the reader fetches its last record again on starting and after any error or pause.
type reader struct {
	client     *client
	partition  int32
	maxValue   int
	at         position
	verifiedAt time.Time // when the last fetch succeeded; zero at the start and after an error
}

// read returns the next messages, which may be none. It may be called again after any error but errReplaced.
func (r *reader) read(ctx context.Context) (*fetchResult, error) {
	wait, recheck := fetchWait, time.Since(r.verifiedAt) > recheckAfter
	if recheck {
		wait = 0 // so that the status is soon up to date
	}
	r.verifiedAt = time.Time{}
	f, err := r.client.fetch(ctx, fetchParams{
		partition: r.partition, offset: r.at.Next, isolation: readCommitted, wait: wait, bytes: fetchBytes,
		maxValue: r.maxValue, maxBatch: r.maxBatch(), maxCost: maxFetchCost,
	})
	if errors.Is(err, kafka.OffsetOutOfRange) {
		f, err = r.outOfRange(ctx)
	}
	if err != nil {
		return nil, err
	}
	// Check after the fetch. Before it, a new log could be too short to compare, and then grow past our offset.
	if recheck {
		if err := r.checkSameLog(ctx, f.end); err != nil {
			f.release()
			return nil, err
		}
	}
	if n := len(f.messages); n > 0 {
		r.at = f.messages[n-1].after()
	}
	if f.next > r.at.Next { // the last offsets held no record, as after compaction
		f.messages = append(f.messages, jumpTo(f.next, jump{last: r.at.Last}))
	}
	r.at.Next, r.verifiedAt = f.next, time.Now()
	return f, nil
}

// locate returns the position of kafka.FirstOffset, of kafka.LastOffset as far as it is committed, or of a time in
// Unix milliseconds: the first record that is not older, or else the end. It does not move the reader.
func (r *reader) locate(ctx context.Context, which int64) (position, error) {
	offset, err := r.client.listOffset(ctx, r.partition, which, readCommitted)
	if err == nil && offset < 0 && which >= 0 {
		return r.locate(ctx, kafka.LastOffset)
	}
	return position{Next: offset, Last: noFingerprint}, err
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
	f, err := r.client.fetch(ctx, fetchParams{
		partition: r.partition, offset: last.Offset, isolation: readUncommitted, bytes: 1, maxBatch: r.maxBatch(), maxCost: 1,
	})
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
	first, err := r.client.listOffset(ctx, r.partition, kafka.FirstOffset, readUncommitted)
	if err != nil {
		return nil, err
	}
	end, err := r.client.listOffset(ctx, r.partition, kafka.LastOffset, readUncommitted)
	switch {
	case err != nil:
		return nil, err
	case r.at.Next < first:
		return newFetchResult(first, end, jumpTo(first, jump{last: noFingerprint, gap: true, lost: first - r.at.Next})), nil
	case r.at.Next > end:
		return nil, fmt.Errorf("the next offset to read is %d, but the log ends at %d: %w", r.at.Next, end, errReplaced)
	}
	return nil, kafka.OffsetOutOfRange // the log has changed since the fetch
}
