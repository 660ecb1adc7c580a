package broker

import (
	"context"
	"sync/atomic"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol/listoffsets"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Isolation levels, as the protocol numbers them.
const (
	readUncommitted int8 = iota
	readCommitted
)

// Config says which brokers and topics a Client is for.
type Config struct {
	Brokers         []string // HOST:PORT, for the first connection
	Topic           string   // the one that is read
	DeadLetterTopic string   // the one that is written, if any
	ClientID        string   // "replayring" by default
	TLS             *TLS     // nil for plain text
	SASL            *SASL    // nil for no login
}

// Client makes one source's requests. It is safe for concurrent use.
type Client struct {
	*pool
	topic       string
	topics      []string // that one and the dead-letter topic
	bootstrap   []string
	cluster     atomic.Pointer[cluster]
	describing  chan struct{}          // a lock, held while asking for metadata
	coordinator atomic.Pointer[string] // the address of the Kafka group's, or nil until it is looked up
}

// NewClient checks the settings, and contacts nobody.
func NewClient(config Config) (*Client, error) {
	pool, err := newPool(config)
	if err != nil {
		return nil, err
	}
	c := &Client{pool: pool, topic: config.Topic, topics: []string{config.Topic}, bootstrap: config.Brokers, describing: make(chan struct{}, 1)}
	if config.DeadLetterTopic != "" {
		c.topics = append(c.topics, config.DeadLetterTopic)
	}
	c.cluster.Store(new(cluster))
	return c, nil
}

// HighWatermark returns the offset after a partition's last record, even if that is in an open transaction.
func (c *Client) HighWatermark(ctx context.Context, partition int32) (int64, error) {
	l, err := c.leader(ctx, c.topic, partition, recently())
	if err != nil {
		return 0, err
	}
	at, err := c.listPosition(ctx, l, kafka.LastOffset, readUncommitted)
	return at.Next, err
}

// listPosition finds kafka.FirstOffset, kafka.LastOffset or a time in Unix milliseconds. Next is negative if no record is that new.
func (c *Client) listPosition(ctx context.Context, l *leader, which int64, isolation int8) (Position, error) {
	response, err := call[*kmsg.ListOffsetsResponse](ctx, c.pool, l.address, &listoffsets.Request{
		ReplicaID:      -1,
		IsolationLevel: isolation,
		Topics: []listoffsets.RequestTopic{{
			Topic:      c.topic,
			Partitions: []listoffsets.RequestPartition{{Partition: l.partition, CurrentLeaderEpoch: l.epoch, Timestamp: which}},
		}},
	})
	if err != nil {
		return Position{}, err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return Position{}, errNoAnswer
	}
	found := response.Topics[0].Partitions[0]
	at := Position{Next: found.Offset, Last: NoFingerprint, lineage: lineage{l.topicID, startOfEpoch(found.LeaderEpoch, found.Offset)}}
	return at, kafkaError(found.ErrorCode)
}
