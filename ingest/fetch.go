package ingest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/fetch"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	fetchWait  = 500 * time.Millisecond
	fetchBytes = 4 << 20 // a broker sends more if the first batch alone is larger
	// maxFetchCost bounds fetchResult.cost. A decompressed batch may also exceed the largest value by this much.
	maxFetchCost = 64 << 20
)

var errNoAnswer = errors.New("the broker's reply leaves out the partition")

// fetchParams describe a fetch of one partition, and bound the memory of its result.
type fetchParams struct {
	partition int32
	offset    int64
	isolation int8
	wait      time.Duration
	bytes     int32

	maxValue int // the largest value that is kept whole
	maxBatch int // the largest batch, once decompressed
	maxCost  int // the fetchResult.cost at which to stop
}

// fetch returns the records from q.offset on. It does not use kafka-go's Reader or Client.Fetch,
// which return aborted records and transaction markers as if they were data.
func (c *client) fetch(ctx context.Context, q fetchParams) (*fetchResult, error) {
	reply, err := call[*fetchReply](ctx, c, &rawFetch{Request: &fetch.Request{
		ReplicaID:      -1,
		MaxWaitTime:    int32(q.wait.Milliseconds()),
		MinBytes:       1,
		MaxBytes:       q.bytes,
		IsolationLevel: q.isolation,
		SessionEpoch:   -1,
		Topics: []fetch.RequestTopic{{Topic: c.topic, Partitions: []fetch.RequestPartition{{
			Partition: q.partition, CurrentLeaderEpoch: -1, FetchOffset: q.offset, LogStartOffset: -1, PartitionMaxBytes: q.bytes,
		}}}},
	}})
	if err != nil {
		return nil, err
	}
	defer fetchReplies.Put(reply)
	parsed, err := reply.parse()
	if err != nil {
		return nil, err
	}
	return readBatches(parsed, q)
}

// rawFetch is a fetch that kafka-go routes to the partition's leader as usual, but whose reply it does not parse.
type rawFetch struct {
	*fetch.Request
	version int16
}

// Required implements protocol.RawExchanger.
func (f *rawFetch) Required(versions map[protocol.ApiKey]int16) bool {
	f.version = versions[protocol.Fetch]
	return true
}

// RawExchange implements protocol.RawExchanger.
func (f *rawFetch) RawExchange(conn io.ReadWriter) (protocol.Message, error) {
	const correlation = 0 // a connection has one request in flight, and is closed after an error
	if f.version < 4 {
		return nil, fmt.Errorf("the broker has version %d of the request, want 4 (Kafka 0.11) or later", f.version)
	}
	if err := protocol.WriteRequest(conn, f.version, correlation, clientID, f.Request); err != nil {
		return nil, err
	}
	var head struct{ Size, Correlation int32 }
	if err := binary.Read(conn, binary.BigEndian, &head); err != nil {
		return nil, err
	}
	if head.Size < 4 || head.Correlation != correlation {
		return nil, fmt.Errorf("got a reply of %d bytes to request %d, want one to request %d", head.Size, head.Correlation, correlation)
	}
	reply, size := fetchReplies.Get().(*fetchReply), int(head.Size-4)
	reply.version, reply.body = f.version, slices.Grow(reply.body[:0], size)[:size]
	_, err := io.ReadFull(conn, reply.body)
	return reply, err
}

// fetchReply is the unparsed reply to a rawFetch.
type fetchReply struct {
	version int16 // from 4 to 11
	body    []byte
}

var fetchReplies = sync.Pool{New: func() any { return new(fetchReply) }}

func (*fetchReply) ApiKey() protocol.ApiKey { return protocol.Fetch } //nolint:revive // the name is kafka-go's

// partitionReply is what a fetch's reply says of its one partition.
type partitionReply struct {
	highWatermark int64
	aborted       []transaction
	batches       []byte // shares the reply's memory
}

// transaction is a Kafka transaction, known by its producer's id and its first offset.
type transaction struct{ producer, first int64 }

func (r *fetchReply) parse() (*partitionReply, error) {
	response := kmsg.FetchResponse{Version: r.version}
	err := response.ReadFrom(r.body)
	if response.ErrorCode != 0 {
		return nil, kafkaError(response.ErrorCode)
	}
	if err != nil || len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return nil, errNoAnswer
	}
	p := &response.Topics[0].Partitions[0]
	parsed := &partitionReply{highWatermark: p.HighWatermark, batches: p.RecordBatches}
	for _, t := range p.AbortedTransactions {
		parsed.aborted = append(parsed.aborted, transaction{t.ProducerID, t.FirstOffset})
	}
	return parsed, kafkaError(p.ErrorCode)
}
