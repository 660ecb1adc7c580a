package ingest

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/graph"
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
	client   *client
	log      *slog.Logger
	ctx      context.Context // ends when the source is closed
	stop     context.CancelFunc
	serverID uint64 // names this server to its Kafka group
	rewinds  chan *rewind

	// initialPartitions is how many partitions the topic had when the source first saw it. Later ones hold only later
	// records, so they are read from their start even under "latest". It is set before any partition is read.
	initialPartitions int32
	handoffErr        error       // of the last handoff to the Kafka group
	readsAll          atomic.Bool // no partition of the topic is left to other servers

	// Only the goroutine that feeds uses these.
	streams   *ledger[int64, *stream]
	histories *ledger[struct{}, history] // has one at most
	serial    int64                      // counts the records that were run, even those that were undone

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
	client, err := newClient(config)
	if err != nil {
		return nil, err
	}
	target, err := openTarget(engine, config, `source "`+name+`"`)
	if err != nil {
		client.close()
		return nil, err
	}
	s := &source{
		name: name, config: config, options: options, engine: engine, target: target, client: client,
		decoder:  tensor.Decoder{DTypeOf: target.program.Input, Ignore: config.Ignore, Limits: options.Limits, MaxBytes: options.MaxBody},
		log:      options.Logger.With("source", name),
		serverID: target.serverID(), rewinds: make(chan *rewind), state: starting,
	}
	s.forgetAll()
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s, nil
}

// partition returns the partition's state, which it makes on first use.
func (s *source) partition(id int32) *partition {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.partitions[id] == nil {
		s.partitions[id] = s.newPartition(id)
	}
	return s.partitions[id]
}

func (s *source) newReader(partition int32, at position) *reader {
	return &reader{client: s.client, partition: partition, maxValue: s.options.MaxBody, at: at}
}

// read feeds the target until the source is closed.
func (s *source) read() {
	if s.config.Group != "" {
		(&kafkaMember{source: s}).participate(s.ctx)
	} else {
		s.readShare(s.ctx, alone{s})
	}
}

// share is the partitions that this server reads: those of its configuration, or those that a Kafka group assigned.
type share interface {
	// among returns them, for a topic with so many.
	among(count int32) []int32
	// watch runs beside the reading, until ctx ends. It calls read with the topic's count whenever that may be new.
	watch(ctx context.Context, read func(count int32))
	// persist makes their positions outlast a crash.
	persist() error
}

// readShare feeds a share until ctx ends. It stops for each rewind, and after a failure until the next rewind.
func (s *source) readShare(ctx context.Context, own share) {
	for ctx.Err() == nil {
		reading, stop := context.WithCancel(ctx)
		var readers sync.WaitGroup
		if !s.hasFailed() {
			s.startReading(reading, stop, &readers, own)
		}
		var asked *rewind
		select {
		case asked = <-s.rewinds:
		case <-ctx.Done():
		}
		stop()
		if readers.Wait(); asked != nil {
			asked.done <- s.rewind(asked, own)
		}
	}
}

func (s *source) startReading(ctx context.Context, stop func(), readers *sync.WaitGroup, own share) {
	m, started := newMerge(s), map[int32]bool{}
	read := func(count int32) {
		ids := own.among(count)
		var lanes []*lane
		for _, id := range ids {
			if !started[id] {
				started[id], lanes = true, append(lanes, newLane(s.partition(id), m.wake))
			}
		}
		s.readsAll.Store(len(slices.DeleteFunc(slices.Clone(ids), func(id int32) bool { return id >= count })) == int(count))
		m.add(lanes)
		for _, l := range lanes {
			l.setHealth(func(h *health) { *h = health{owned: true, end: h.end} })
			readers.Go(func() {
				if err := l.run(ctx); err != nil {
					s.fail(err)
					stop()
				}
			})
		}
		s.setState(running)
	}
	readers.Go(func() { m.run(ctx) })
	readers.Go(func() { own.watch(ctx, read) })
}

// alone is the share of a source with no Kafka group: the listed partitions, or else all that the topic has or gains.
type alone struct{ *source }

func (a alone) among(count int32) []int32 {
	if a.config.Partitions != nil {
		return a.config.Partitions
	}
	return firstPartitions(count)
}

func firstPartitions(count int32) (ids []int32) {
	for id := range count {
		ids = append(ids, id)
	}
	return ids
}

func (a alone) watch(ctx context.Context, read func(count int32)) {
	for count, ok := a.awaitTopic(ctx); ok; count, ok = a.awaitTopic(ctx) {
		read(count)
		sleep(ctx, a.options.timing.watch)
	}
}

func (a alone) persist() error { return a.engine.Sync() }

// awaitTopic returns the number of partitions once the topic exists, or false if ctx ended first.
func (s *source) awaitTopic(ctx context.Context) (int32, bool) {
	var failures outage
	for retry := new(backoff); ; retry.wait(ctx) {
		count, err := s.client.partitionCount(ctx, s.config.Topic)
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
