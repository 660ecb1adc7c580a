package ingest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/segmentio/kafka-go"
)

// This file has what a member of a Kafka group does with its partitions in one generation.

// serve reads the assigned partitions until the generation ends, and then hands them off.
// Heartbeats go on through the handoff, even after ctx has ended, so that a slow sync does not get the member dropped.
func (m *kafkaMember) serve(ctx context.Context) {
	generation, end := context.WithCancel(ctx)
	defer end()
	beating, stopBeating := context.WithCancel(context.WithoutCancel(ctx))
	var heartbeats, readers sync.WaitGroup
	heartbeats.Go(func() { m.sendHeartbeats(beating, end) })

	for id, offset := range m.committed {
		m.startPartition(generation, &readers, id, offset)
	}
	m.setState(running)
	m.log.Info("joined the group", "group", m.config.Group, "generation", m.generation, "partitions", len(m.committed))
	for sleep(generation, m.options.timing.commit) && !m.topicResized(generation) {
		if err := m.commit(generation); err != nil && generation.Err() == nil && !errors.Is(err, kafka.RebalanceInProgress) {
			m.report(fmt.Errorf("committing to group %q: %w", m.config.Group, err))
		}
	}
	end()
	m.setState(starting)
	readers.Wait()
	m.handOff()
	stopBeating()
	heartbeats.Wait()
}

// handOff commits the final offsets of partitions that are no longer being read.
func (m *kafkaMember) handOff() {
	if m.status().State == failed { // its offsets are for a log that is gone
		return
	}
	m.handoffErr = m.commitWithRetries()
	if m.handoffErr != nil {
		m.handoffErr = fmt.Errorf("the handoff in group %q failed, so another server may take some records again: %w", m.config.Group, m.handoffErr)
		m.report(m.handoffErr)
	}
	for id := range m.committed {
		m.partition(id).setHealth(func(h *health) { h.owned = false })
	}
}

func (m *kafkaMember) commitWithRetries() error {
	if err := m.engine.Sync(); err != nil { // before the timeout starts, so that a slow disk does not fail the handoff
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), m.options.timing.handoff)
	defer cancel()
	for retry := new(backoff); ; {
		if err := m.commit(ctx); err == nil || fenced(err) || !retry.wait(ctx) {
			return err
		}
	}
}

// commit sends the Kafka group the positions that have moved. It reads them first and then syncs the journal,
// so a committed offset never covers rows that a crash could still lose here.
func (m *kafkaMember) commit(ctx context.Context) error {
	moved := map[int32]*committedOffset{}
	for id, committed := range m.committed {
		if offset := m.partition(id).offsetToCommit(committed.Next); offset != nil {
			moved[id] = offset
		}
	}
	if len(moved) == 0 {
		return nil
	}
	if err := m.engine.Sync(); err != nil {
		return err
	}
	if err := m.commitOffsets(ctx, moved); err != nil {
		return err
	}
	maps.Copy(m.committed, moved)
	return nil
}
