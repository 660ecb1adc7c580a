package ingest

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/tensor"
)

// source is one running Source.
type source struct {
	name     string
	config   Source
	options  Options
	engine   *graph.Engine
	target   *target
	decoder  tensor.Decoder
	client   *broker.Client
	log      *slog.Logger
	ctx      context.Context // ends when the source is closed
	stop     context.CancelFunc
	serverID uint64 // names this server to its Kafka group
	rewinds  chan *rewind
	siblings *siblings

	// initialPartitions is how many partitions the topic had when the source first saw it. Later ones hold only later
	// records, so they are read from their start even under "latest". It is set before any partition is read.
	initialPartitions int32
	handoffErr        error       // of the last handoff to the Kafka group
	readsAll          atomic.Bool // no partition of the topic is left to other servers

	// Only the goroutine that feeds uses these.
	streams   *ledger[int64, *stream]
	keyHomes  map[int64]int32             // by keyHash, the partition of its streams, which spares most rejections a search of them all
	histories *ledger[struct{}, history]  // has one at most
	unread    *ledger[int32, unreadUntil] // by partition
	appends   int64                       // counts the appends to tables with episodes, even those that were undone
	// formerUses are those of the current attempt. It may have one for each row, so their memory is kept for the next.
	formerUses []formerUse

	mu                sync.Mutex // locked before any partition's
	partitions        map[int32]*partition
	state             state
	feeding           feeding
	counts            counters
	rejectedLast      int64 // how many records were rejected after the last that was accepted
	deadLettersResume time.Time
	lastError         string
	logSince          time.Time // when the current logPeriod began
	logged, unlogged  int       // errors logged in that period; errors left out since the last line
}

func openSource(engine *graph.Engine, name string, config Source, options Options) (*source, error) {
	if err := config.check(name); err != nil {
		return nil, err
	}
	client, err := broker.NewClient(config.clientConfig())
	if err != nil {
		return nil, err
	}
	target, err := openTarget(engine, name, config)
	if err != nil {
		client.Close()
		return nil, err
	}
	s := &source{
		name: name, config: config, options: options, engine: engine, target: target, client: client,
		decoder: tensor.Decoder{
			DTypeOf: target.dtypeOf, DefaultOf: target.defaultOf, FormOf: target.formOf,
			Ignore: config.Ignore, Limits: options.Limits, MaxBytes: options.MaxBody,
		},
		log:      options.Logger.With("source", name),
		serverID: target.serverID(name), rewinds: make(chan *rewind), siblings: new(siblings), state: starting,
	}
	s.forgetAll()
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s, nil
}

func (s *source) ledgers() [3]pending { return [...]pending{s.streams, s.histories, s.unread} }

// partition returns the partition's state, which it makes on first use.
func (s *source) partition(id int32) *partition {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.partitions[id] == nil {
		s.partitions[id] = s.newPartition(id)
	}
	return s.partitions[id]
}

func (s *source) newReader(partition int32, at broker.Position) *broker.Reader {
	return s.client.NewReader(partition, at, s.options.MaxBody)
}

// read feeds the target until the source is closed.
func (s *source) read() {
	if s.config.Group != "" {
		newKafkaMember(s).participate(s.ctx)
	} else {
		s.readShare(s.ctx, alone{s})
	}
}

// awaitTopic returns the number of partitions once the topic exists, or false if ctx ended first.
func (s *source) awaitTopic(ctx context.Context) (int32, bool) {
	var failures outage
	for retry := new(backoff); ; retry.wait(ctx) {
		count, err := s.client.PartitionCount(ctx, s.config.Topic)
		if ctx.Err() != nil {
			return 0, false
		}
		if s.initialPartitions == unknown && (err == nil || errors.Is(err, kafka.UnknownTopicOrPartition)) {
			s.initialPartitions = count
		}
		if err == nil {
			return count, true
		}
		if failures.serious(err, s.options.timing.grace) {
			s.report(err)
			s.setState(retrying)
		}
	}
}
