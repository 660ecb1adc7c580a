package ingest

import (
	"context"
	"slices"
	"sync"
)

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
		s.readsAll.Store(len(slices.DeleteFunc(slices.Clone(ids), func(id int32) bool { return id >= count })) == int(count))
		if len(started) == 0 && !s.readsAll.Load() {
			s.leaveUnread(ctx)
		}
		var lanes []*lane
		for _, id := range ids {
			if !started[id] {
				started[id], lanes = true, append(lanes, newLane(s.partition(id), m.wake))
			}
		}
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
