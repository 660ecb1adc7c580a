package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// This file finds where a new leader's log parts from the one that was read (KIP-320). After an unclean election,
// the leader lacks the newest records, and gives their offsets to others.

// checkLeaderEpoch returns a jump back to the point of divergence, or nil if the leader has all that was read.
func (r *Reader) checkLeaderEpoch(ctx context.Context) (*FetchResult, error) {
	read, l := r.At.LeaderEpoch, r.leader
	switch {
	case !read.known() || l.epoch == noEpoch || l.epoch == read.Number:
		return nil, nil
	case l.epoch < read.Number && r.At.TopicID.known():
		return nil, fmt.Errorf("the cluster is at leader epoch %d, but epoch %d has been read. If it was restored from a backup, "+
			"use `replayring rewind`: %w", l.epoch, read.Number, kafka.FencedLeaderEpoch)
	case l.epoch < read.Number: // with no id, this may be a new topic, which checkSameLog will notice
		return nil, nil
	}
	common, err := r.lastInCommon(ctx)
	if errors.Is(err, errOldBroker) || errors.Is(err, errEpochUnknown) {
		return nil, nil
	} else if err != nil || common.end >= r.At.Next {
		return nil, err
	}
	end, err := r.client.listPosition(ctx, l, kafka.LastOffset, readUncommitted)
	if err != nil {
		return nil, err
	}
	to := Position{common.end, NoFingerprint, lineage{l.topicID, epochSpan{Number: l.epoch, Since: common.end, Previous: common.epoch}}}
	return newFetchResult(to.Next, end.Next, JumpToPosition(to, Jump{Gap: true, Truncated: r.At.Next - to.Next})), nil
}

// epochEnd is a leader epoch, with the offset after its last record.
type epochEnd struct {
	epoch int32
	end   int64
}

// lastInCommon returns the newest epoch that was read and that the leader has, and how far the two agree in it.
func (r *Reader) lastInCommon(ctx context.Context) (epochEnd, error) {
	read := r.At.LeaderEpoch
	common, err := r.client.endOfEpoch(ctx, r.leader, read.Number)
	if err != nil || common.epoch == read.Number {
		return common, err
	}
	// The leader has no record of that epoch. It may also have had one of its own in between, which was never read.
	if read.Previous != noEpoch && common.epoch > read.Previous {
		common, err = r.client.endOfEpoch(ctx, r.leader, read.Previous)
	}
	common.end = min(common.end, read.Since)
	return common, err
}

var errEpochUnknown = errors.New("the leader cannot say where the epoch ended")

// endOfEpoch returns the newest epoch in the leader's log that is not after the given one.
func (c *Client) endOfEpoch(ctx context.Context, l *leader, epoch int32) (epochEnd, error) {
	response, err := call[*kmsg.OffsetForLeaderEpochResponse](ctx, c.pool, l.address, &kmsg.OffsetForLeaderEpochRequest{
		Version: 4, ReplicaID: -1,
		Topics: []kmsg.OffsetForLeaderEpochRequestTopic{{
			Topic:      c.topic,
			Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{{Partition: l.partition, CurrentLeaderEpoch: l.epoch, LeaderEpoch: epoch}},
		}},
	})
	if err != nil {
		return epochEnd{}, err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return epochEnd{}, errNoAnswer
	}
	p := response.Topics[0].Partitions[0]
	if p.ErrorCode == 0 && (p.EndOffset < 0 || p.LeaderEpoch < 0 || p.LeaderEpoch > epoch) {
		return epochEnd{}, errEpochUnknown
	}
	return epochEnd{p.LeaderEpoch, p.EndOffset}, kafkaError(p.ErrorCode)
}
