package broker

import (
	"context"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/produce"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Produce writes to the topic's partition number from, modulo its count, and waits for all in-sync replicas.
// The broker gives them the timeout.
func (c *Client) Produce(ctx context.Context, topic string, from int32, records []protocol.Record, timeout time.Duration) error {
	count, err := c.PartitionCount(ctx, topic)
	if err != nil {
		return err
	}
	l, err := c.leader(ctx, topic, from%count, recently())
	if err != nil {
		return err
	}
	response, err := call[*kmsg.ProduceResponse](ctx, c.pool, l.address, &produce.Request{
		Acks:    int16(kafka.RequireAll),
		Timeout: int32(timeout.Milliseconds()),
		Topics: []produce.RequestTopic{{Topic: topic, Partitions: []produce.RequestPartition{{
			Partition: l.partition,
			RecordSet: protocol.RecordSet{Records: protocol.NewRecordReader(records...)},
		}}}},
	})
	if err != nil {
		return err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return errNoAnswer
	}
	p := response.Topics[0].Partitions[0]
	err = kafkaError(p.ErrorCode)
	if err != nil && len(p.ErrorRecords) > 0 && p.ErrorRecords[0].ErrorMessage != nil { // such as no key for a compacted topic
		return fmt.Errorf("%w: %s", err, *p.ErrorRecords[0].ErrorMessage)
	}
	return err
}
