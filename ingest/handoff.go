package ingest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// term is a member's share of the partitions in one generation of its Kafka group.
type term struct {
	*kafkaMember
	end context.CancelFunc
}

// serve reads the assigned partitions until the generation ends, and then hands them off.
// Heartbeats go on through the handoff, even after ctx has ended, so that a slow sync does not get the member dropped.
func (m *kafkaMember) serve(ctx context.Context) {
	beating, stopBeating := context.WithCancel(context.WithoutCancel(ctx))
	ctx, end := context.WithCancel(ctx)
	defer end()
	var heartbeats sync.WaitGroup
	heartbeats.Go(func() { m.sendHeartbeats(beating, end) })

	m.log.Info("joined the group", "group", m.config.Group, "partitions", len(m.committed))
	t := term{m, end}
	t.takeOver(ctx)
	m.readShare(ctx, t)
	m.setState(starting)
	t.handOff()
	stopBeating()
	heartbeats.Wait()
}

// takeOver brings every partition's position in line with what the Kafka group has committed.
func (t term) takeOver(ctx context.Context) {
	var moves []*entry
	for id, committed := range t.committed {
		if move := t.partition(id).resume(committed); move != nil {
			moves = append(moves, move)
		}
	}
	t.feed(ctx, moves)
	for id, committed := range t.committed {
		committed.restarts = t.partition(id).restarts
	}
	t.feed(ctx, t.leaveOthers(ctx))
}

// resume returns the move to where this server goes on with a partition that it has been assigned, or nil.
//
// A committed offset beyond the stored one means that other servers have the records between. But if the latest of them
// were committed by this server, it has lost the end of its log since, and reads them again.
// A stored position counts for nothing if the partition has since been rewound, or its topic made again.
func (p *partition) resume(committed *committedOffset) *entry {
	to, writers := committed.Position, committed.writers
	if n := len(committed.Tenures); n > 0 && committed.Tenures[n-1].Server == p.source.serverID {
		to, writers = to.ElsewhereInTopic(committed.Tenures[n-1].From), nil
	}
	if committed.Rewinds <= p.rewinds && !p.at.InOtherTopic(to) && !p.at.Before(to) {
		return nil
	}
	return p.skip(committed, to, writers)
}

// leaveOthers returns the moves for the partitions that other servers read, where this one has ever taken records.
func (t term) leaveOthers(ctx context.Context) (moves []*entry) {
	count, _ := t.awaitTopic(ctx)
	others := slices.DeleteFunc(firstPartitions(count), func(id int32) bool { return t.committed[id] != nil })
	offsets, err := t.fetchOffsets(ctx, others)
	if err != nil && ctx.Err() == nil && !broker.IsRoutine(err) {
		t.report(fmt.Errorf("fetching the offsets of group %q: %w", t.config.Group, err))
	}
	for _, id := range others {
		switch p, c := t.partition(id), offsets[id]; {
		case err == nil && c.takenBy(t.serverID, p.stored.Next, c.Next) > 0:
			moves = append(moves, p.skip(c, c.Position, c.writers))
		case p.stored.Next != unknown:
			moves = append(moves, p.moveTo(p.stored, broker.Jump{}, func(a *attempt) { p.writers.releaseAll(a.doubtWriter) }))
		}
	}
	return moves
}

// skip returns a move past records that other servers have, which are a gap here.
// Those among them that this server had committed as its own are lost.
func (p *partition) skip(committed *committedOffset, to broker.Position, writers []handedWriter) *entry {
	lost := committed.takenBy(p.source.serverID, p.at.Next, to.Next)
	return p.moveTo(to, broker.Jump{Gap: true, Lost: lost}, func(a *attempt) {
		if committed.Rewinds > p.rewinds {
			a.startAgain(committed.Rewinds)
		}
		p.writers.releaseAll(a.doubtWriter)
		p.writers.adopt(writers, to.Next)
		p.writers.trim(a.doubtWriter)
		if lost > 0 {
			a.warning = p.wrap(fmt.Errorf("%d records before offset %d are lost: this server had taken them, and its data directory no longer has them", lost, to.Next))
		}
	})
}

func (t term) among(int32) []int32 { return slices.Collect(maps.Keys(t.committed)) }

// watch commits the offsets at intervals, and ends the generation if the topic gains partitions.
func (t term) watch(ctx context.Context, read func(count int32)) {
	var failures outage
	for count, ok := t.awaitTopic(ctx); ok; count, ok = t.awaitTopic(ctx) {
		if read(count); !sleep(ctx, t.options.timing.commit) {
			return
		}
		if t.topicResized(ctx) {
			t.end()
		} else if err := t.commit(ctx); failures.serious(err, t.options.timing.grace) && ctx.Err() == nil && !broker.GenerationOver(err) {
			t.report(fmt.Errorf("committing to group %q: %w", t.config.Group, err))
		}
	}
}

// handOff commits the final offsets of partitions that are no longer being read.
func (t term) handOff() {
	if !t.hasFailed() { // or its offsets are for a log that is gone
		if t.handoffErr = t.persist(); t.handoffErr != nil {
			t.handoffErr = fmt.Errorf("the handoff in group %q failed, so another server may take some records again: %w", t.config.Group, t.handoffErr)
			t.report(t.handoffErr)
		}
	}
	for id := range t.committed {
		t.partition(id).setHealth(func(h *health) { *h = health{} })
	}
}

func (t term) persist() error {
	if err := t.engine.Sync(); err != nil { // before the timeout starts, so that a slow disk does not fail the handoff
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), t.options.timing.handoff)
	defer cancel()
	for retry := new(backoff); ; {
		if err := t.commit(ctx); err == nil || broker.Fenced(err) || !retry.wait(ctx) {
			return err
		}
	}
}

// commit sends the Kafka group the positions that have moved. It reads them first and then syncs the journal,
// so a committed offset never covers rows that a crash could still lose here.
func (t term) commit(ctx context.Context) error {
	moved := map[int32]*committedOffset{}
	for id, committed := range t.committed {
		if offset := t.partition(id).offsetToCommit(committed); offset != nil {
			moved[id] = offset
		}
	}
	if len(moved) == 0 {
		return nil
	}
	if err := t.engine.Sync(); err != nil {
		return err
	}
	if err := t.commitOffsets(ctx, moved); err != nil {
		return err
	}
	maps.Copy(t.committed, moved)
	return nil
}
