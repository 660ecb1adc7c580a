package ingest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go/protocol/listoffsets"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Isolation levels, as the protocol numbers them.
const (
	readUncommitted int8 = iota
	readCommitted
)

// client makes one source's requests.
type client struct {
	*pool
	topic       string
	topics      []string // that one and the dead-letter topic
	bootstrap   []string
	cluster     atomic.Pointer[cluster]
	describing  chan struct{}          // a lock, held while asking for metadata
	coordinator atomic.Pointer[string] // the address of the Kafka group's, or nil until it is looked up
}

func newClient(config Source) (*client, error) {
	pool, err := newPool(config)
	if err != nil {
		return nil, err
	}
	c := &client{pool: pool, topic: config.Topic, topics: []string{config.Topic}, bootstrap: config.Brokers, describing: make(chan struct{}, 1)}
	if config.DeadLetterTopic != "" {
		c.topics = append(c.topics, config.DeadLetterTopic)
	}
	c.cluster.Store(new(cluster))
	return c, nil
}

// listOffset returns a partition's kafka.FirstOffset, or its kafka.LastOffset, which is one past its last record.
func (c *client) listOffset(ctx context.Context, partition int32, which int64, isolation int8) (int64, error) {
	l, err := c.leader(ctx, c.topic, partition, recently())
	if err != nil {
		return 0, err
	}
	at, err := c.listPosition(ctx, l, which, isolation)
	return at.Next, err
}

// listPosition also takes a time in Unix milliseconds. Next is then negative if no record is that new.
func (c *client) listPosition(ctx context.Context, l *leader, which int64, isolation int8) (position, error) {
	response, err := call[*kmsg.ListOffsetsResponse](ctx, c.pool, l.address, &listoffsets.Request{
		ReplicaID:      -1,
		IsolationLevel: isolation,
		Topics: []listoffsets.RequestTopic{{
			Topic:      c.topic,
			Partitions: []listoffsets.RequestPartition{{Partition: l.partition, CurrentLeaderEpoch: l.epoch, Timestamp: which}},
		}},
	})
	if err != nil {
		return position{}, err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return position{}, errNoAnswer
	}
	found := response.Topics[0].Partitions[0]
	at := position{Next: found.Offset, Last: noFingerprint, lineage: lineage{l.topicID, startOfEpoch(found.LeaderEpoch, found.Offset)}}
	return at, kafkaError(found.ErrorCode)
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// backoff spaces out retries. The zero value is ready.
type backoff struct{ pause time.Duration }

// wait sleeps twice as long as the last time, up to a second. It reports false if ctx ended first.
func (b *backoff) wait(ctx context.Context) bool {
	b.pause = min(max(2*b.pause, 25*time.Millisecond), time.Second)
	return sleep(ctx, b.pause)
}
