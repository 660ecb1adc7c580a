package ingest

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/tensor"
)

// source is one running Source.
type source struct {
	name    string
	config  Source
	options Options
	engine  *graph.Engine
	target  *target
	decoder tensor.Decoder
	client  *client
	log     *slog.Logger
	ctx     context.Context // ends when the source is closed or fails
	stop    context.CancelFunc

	// initialPartitions is how many partitions the topic had when the source first saw it. Later ones hold only later
	// records, so they are read from their start even under "latest". It is set before any partition is read.
	initialPartitions int32
	serverID          uint64 // names this server to its Kafka group
	handoffErr        error  // of the last handoff to the Kafka group

	mu               sync.Mutex // locked before any partition's
	partitions       map[int32]*partition
	state            state
	lastError        string
	logSince         time.Time // when the current logPeriod began
	logged, unlogged int       // errors logged in that period; errors left out since the last line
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
		decoder:           tensor.Decoder{DTypeOf: target.program.Input, Limits: options.Limits, MaxBytes: options.MaxBody},
		log:               options.Logger.With("source", name),
		serverID:          target.serverID(),
		initialPartitions: unknown, partitions: map[int32]*partition{}, state: starting,
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s, nil
}

// partition returns the partition's state, which it makes on first use.
func (s *source) partition(id int32) *partition {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.partitions[id]
	if p == nil {
		p = &partition{
			source: s, id: id, at: position{Next: unknown, Last: noFingerprint},
			streams: streamMap{target: s.target}, unsaved: map[writerID]bool{}, writers: writers{},
		}
		p.streams.reset()
		s.partitions[id] = p
	}
	return p
}

// read feeds the target until the source is closed or fails.
func (s *source) read() {
	if s.config.Group != "" {
		(&kafkaMember{source: s}).participate(s.ctx)
	} else {
		s.readAlone(s.ctx)
	}
}

// readAlone reads without a Kafka group: the listed partitions, or else all that the topic has or gains.
func (s *source) readAlone(ctx context.Context) {
	var readers sync.WaitGroup
	defer readers.Wait()
	started := map[int32]bool{}
	for {
		count, ok := s.awaitTopic(ctx)
		if !ok {
			return
		}
		wanted := s.config.Partitions
		for id := int32(0); s.config.Partitions == nil && id < count; id++ {
			wanted = append(wanted, id)
		}
		for _, id := range wanted {
			if !started[id] {
				started[id] = true
				s.startPartition(ctx, &readers, id, nil)
			}
		}
		s.setState(running)
		sleep(ctx, s.options.timing.watch)
	}
}

func (s *source) startPartition(ctx context.Context, readers *sync.WaitGroup, id int32, committed *committedOffset) {
	p := s.partition(id)
	p.setHealth(func(h *health) { *h = health{owned: true} })
	readers.Go(func() { p.read(ctx, committed) })
}

// awaitTopic returns the number of partitions once the topic exists, or false if ctx ended first.
func (s *source) awaitTopic(ctx context.Context) (int32, bool) {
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
		s.report(err)
		s.setState(retrying)
	}
}
