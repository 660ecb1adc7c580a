package ingest

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// rewindTimeout bounds each wait of a rewind: for a rebalance to end, and then for the brokers and the engine.
const rewindTimeout = 20 * time.Second

// rewind is a request to the goroutine that reads a source's share.
type rewind struct {
	schema.SourceRewind
	ctx  context.Context
	done chan error
}

// Rewind has a source go on from elsewhere in the partitions that this server reads, and revives it if it has failed.
// It forgets those partitions' seqs, so records are applied again. On success the new positions are durable.
// After an error nothing has changed, unless the error says so.
func (s *Sources) Rewind(ctx context.Context, name string, to schema.SourceRewind) error {
	source, ok := s.byName[name]
	if !ok {
		return fault.NotFound.Errorf("there is no source %.300q", name)
	}
	asked := &rewind{to, ctx, make(chan error, 1)}
	select {
	case source.rewinds <- asked:
		return <-asked.done
	case <-ctx.Done():
	case <-source.ctx.Done():
	case <-time.After(rewindTimeout):
	}
	return fault.Unavailable.Errorf("source %q is not reading any partitions now; see its status", name)
}

// rewind runs while nothing is being read.
func (s *source) rewind(asked *rewind, own share) error {
	ctx, cancel := context.WithTimeout(asked.ctx, rewindTimeout)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	count, err := s.client.PartitionCount(ctx, s.config.Topic)
	if err != nil {
		return fault.Unavailable.Errorf("source %q: %w", s.name, err)
	}
	read := slices.DeleteFunc(slices.Clone(own.among(count)), func(id int32) bool { return id >= count })
	targets, err := s.locateAll(ctx, asked.SourceRewind, read)
	if err != nil {
		return fault.CodeOf(err).Errorf("source %q: %w", s.name, err)
	}
	if s.hasFailed() { // the other positions are in a log that is gone
		s.initialPartitions = min(s.initialPartitions, count)
		for id := range s.knownPartitions() {
			if !slices.Contains(read, id) {
				targets[id] = nowhere
			}
		}
	}
	if err := s.moveAll(ctx, targets); err != nil {
		return fault.CodeOf(err).Errorf("source %q: %w", s.name, err)
	}
	s.log.Info("rewound", "partitions", slices.Sorted(maps.Keys(targets)))
	s.revive()
	if err := own.persist(); err != nil {
		return fault.Internal.Errorf("source %q has been rewound, but a crash or a rebalance may undo that: %w", s.name, err)
	}
	return nil
}

// locateAll returns the positions that a rewind asks for, among the partitions that this server reads.
func (s *source) locateAll(ctx context.Context, to schema.SourceRewind, read []int32) (map[int32]broker.Position, error) {
	ids, targets := to.Partitions, map[int32]broker.Position{}
	if ids == nil {
		ids = read
	}
	for _, id := range ids {
		if !slices.Contains(read, id) {
			return nil, fault.Invalid.Errorf("this server does not read partition %d; it reads %v", id, slices.Sorted(slices.Values(read)))
		}
		p := s.partition(id)
		at, err := p.locate(ctx, to)
		if err != nil {
			return nil, fault.CodeOf(err).Errorf("%w", p.wrap(err))
		}
		targets[id] = at
	}
	return targets, nil
}

func (p *partition) locate(ctx context.Context, to schema.SourceRewind) (at broker.Position, err error) {
	find := func(which int64) (found broker.Position) {
		if err != nil {
			return found
		}
		if found, err = p.source.newReader(p.id, nowhere).Locate(ctx, which); err != nil {
			err = fault.Unavailable.Errorf("%w", err)
		}
		return found
	}
	first, end := find(kafka.FirstOffset), find(kafka.LastOffset)
	switch {
	case err != nil:
	case to.Time != nil:
		at = find(max(to.Time.UnixMilli(), 0))
	case *to.Offset == schema.Earliest:
		at = first
	case *to.Offset == schema.Latest:
		at = end
	case *to.Offset < first.Next || *to.Offset > end.Next:
		err = fault.Invalid.Errorf("offset %d is outside its log; want %d to %d", *to.Offset, first.Next, end.Next)
	default:
		at = end // in the first record's leader epoch, the offset would look like a truncated one
		at.Next = *to.Offset
	}
	if err == nil {
		p.setHealth(func(h *health) { h.end = end.Next })
	}
	return at, err
}

// startAgain has the current entry's partition forget its seqs and its streams, since records may now come again.
func (a *attempt) startAgain(rewinds int64) {
	p := a.current.partition
	p.writers.forgetAll(a.doubtWriter)
	p.pending.rewinds, a.rewound = rewinds, append(a.rewound, p.id)
}

// moveAll sets the positions in one run.
func (s *source) moveAll(ctx context.Context, targets map[int32]broker.Position) error {
	var moves []*entry
	for id, to := range targets {
		p := s.partition(id)
		moves = append(moves, p.moveTo(to, broker.Jump{Gap: true}, func(a *attempt) {
			a.startAgain(p.rewinds + 1)
			p.pending.restarts, p.pending.restartedAt = p.restarts+1, to.Next
		}))
	}
	if len(moves) == 0 {
		return nil // it is an idle member of a Kafka group
	}
	if _, err := s.feedSome(ctx, moves); err != nil {
		return err
	}
	for id, to := range targets {
		s.partition(id).setHealth(func(h *health) { h.owned, h.fetched = to.Next != unknown, false })
	}
	return nil
}
