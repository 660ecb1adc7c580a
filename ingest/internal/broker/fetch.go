package broker

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// FetchWait is how long a broker holds a fetch while it has no new record.
	FetchWait = 500 * time.Millisecond
	// FetchBytes is the most that a fetch asks for. A broker sends more if the first batch alone is larger.
	FetchBytes = 4 << 20
	// maxFetchCost bounds FetchResult.cost. A decompressed batch may also exceed the largest value by this much.
	maxFetchCost = 64 << 20
	// fetchByID is the first version of Fetch that names the topic by its id. It came with Kafka 3.1.
	fetchByID = 13
)

var (
	errNoAnswer  = errors.New("the broker's reply leaves out the partition")
	errThrottled = errors.New("the broker's quota holds back every fetch: ten seconds of its consumer_byte_rate must cover the largest batch")
)

// fetchParams describe a fetch of one partition, and bound the memory of its result.
type fetchParams struct {
	offset    int64
	isolation int8
	wait      time.Duration
	bytes     int32
	ahead     bool // the fetch that follows may be sent at once

	maxValue int // the largest value that is kept whole
	maxBatch int // the largest batch, once decompressed
	maxCost  int // the FetchResult.cost at which to stop
}

var fetchBuffers = sync.Pool{New: func() any { return new([]byte) }}

// fetch returns the batches from q.offset on, or errThrottled if the broker withheld them. It does not use kafka-go's
// Reader or Client.Fetch, which return aborted records and transaction markers as if they were data.
func (c *Client) fetch(ctx context.Context, l *leader, q fetchParams) (*partitionReply, error) {
	buffer := fetchBuffers.Get().(*[]byte)
	response, err := c.roundTrip(ctx, l.address, c.fetchRequest(l, q), buffer)
	if err != nil {
		return nil, err
	}
	reply, err := onlyPartition(response.(*kmsg.FetchResponse))
	if err != nil {
		return nil, err
	}
	reply.buffer = buffer
	return reply, nil
}

func (c *Client) fetchRequest(l *leader, q fetchParams) *kmsg.FetchRequest {
	p := kmsg.NewFetchRequestTopicPartition()
	p.Partition, p.CurrentLeaderEpoch, p.FetchOffset, p.PartitionMaxBytes = l.partition, l.epoch, q.offset, q.bytes
	r := kmsg.NewPtrFetchRequest()
	r.MaxWaitMillis, r.MinBytes, r.MaxBytes, r.IsolationLevel = int32(q.wait.Milliseconds()), 1, q.bytes, q.isolation
	r.Topics = []kmsg.FetchRequestTopic{{Topic: c.topic, TopicID: l.topicID, Partitions: []kmsg.FetchRequestTopicPartition{p}}}
	if r.Version = fetchByID; !l.topicID.known() {
		r.Version--
	}
	return r
}

// partitionReply is what a fetch's reply says of its one partition.
type partitionReply struct {
	highWatermark int64
	stable        int64   // the offset up to which no transaction is open
	buffer        *[]byte // of fetchBuffers
	aborted       []transaction
	batches       []byte // shares the reply's memory
	byID          bool   // the broker checked the topic's id
}

// transaction is a Kafka transaction, known by its producer's id and its first offset.
type transaction struct{ producer, first int64 }

func onlyPartition(response *kmsg.FetchResponse) (*partitionReply, error) {
	switch {
	case response.ErrorCode != 0:
		return nil, kafkaError(response.ErrorCode)
	case len(response.Topics) == 0 && response.ThrottleMillis > 0:
		return nil, errThrottled
	case len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1:
		return nil, errNoAnswer
	}
	p := &response.Topics[0].Partitions[0]
	reply := &partitionReply{highWatermark: p.HighWatermark, stable: p.LastStableOffset, batches: p.RecordBatches, byID: response.Version >= fetchByID}
	for _, t := range p.AbortedTransactions {
		reply.aborted = append(reply.aborted, transaction{t.ProducerID, t.FirstOffset})
	}
	return reply, kafkaError(p.ErrorCode)
}
