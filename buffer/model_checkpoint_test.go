package buffer_test

import (
	"context"
	"reflect"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func init() {
	features = append(features, feature{
		events:  []string{"restore", "change during a checkpoint", "refused restore"},
		actions: func(tr *trial) []func() { return []func(){tr.seldom(tr.restoreCheckpoint)} },
	})
}

// busyCheckpoint changes the table and the model between the parts of a checkpoint, up to its commit.
func (tr *trial) busyCheckpoint(changes ...func()) []*effect.Set {
	var saved graphtest.Journal
	committed := false
	tr.Check(tr.Checkpoint(context.Background(), nil, &graph.Selection{Tables: []string{"t"}}, func(set *effect.Set) error {
		err := saved.Keep(set)
		// The parts that were taken at the commit begin with one that has only counters.
		if committed = committed || len(set.Changes) > 0 && len(set.Changes[0].Writes) == 0; !committed && len(set.Changes) > 0 {
			pick(tr.random, changes...)()
			tr.seen["change during a checkpoint"]++
		}
		return err
	}))
	return saved.Sets
}

// restore replaces the table with a checkpoint of what the model has, which puts a gap in every stream.
func (tr *trial) restore(sets []*effect.Set) {
	tr.Check(tr.RestoreCheckpoint(sets, graph.RestoreOptions{Replace: true}))
	tr.restored = tr.next
	for stream := 0; stream < tr.streams && tr.episodes; stream++ {
		tr.cutBelow(tr.next, stream)
	}
}

// restoreCheckpoint takes the table back over changes that the model never sees. Only the gaps are new.
func (tr *trial) restoreCheckpoint() {
	sets := tr.busyCheckpoint(tr.appendRows, tr.appendRows, tr.update, tr.sample, tr.removeRows, tr.gap, tr.separateRows,
		tr.failedGraph, tr.refusedByJournal, tr.seldom(tr.clear))
	epoch := tr.Timeline("table/t")
	if tr.chance(4) {
		tr.journal.Refusal = fault.OutOfSpace.Errorf("the disk is full")
		tr.Refused(tr.RestoreCheckpoint(sets, graph.RestoreOptions{Replace: true}), fault.OutOfSpace)
		tr.journal.Refusal = nil
		tr.seen["refused restore"]++
		return
	}
	var was graphtest.Reply
	const seeded = "table/t/sample?n=20&seed=7"
	if total, _ := tr.masses(tr.starts(tr.capacity)); total > 0 && tr.kind != "fifo" {
		was = tr.Do(seeded, "")
	}
	if tr.chance(2) {
		tr.Do("table/t/clear", "")
	}
	if tr.kind != "fifo" || tr.room() > 0 {
		_, members := tr.newRows(1)
		tr.Do("table/t/append", "{"+members+"}")
	}

	tr.restore(sets)
	tr.Refuse("table/t/scan?epoch="+epoch, "", fault.Conflict, "epoch")
	if was != nil {
		if is := tr.Do(seeded, ""); !reflect.DeepEqual(was, is) {
			tr.t.Fatalf("a seed gave %s, and after a restore %s", was, is)
		}
		tr.sampled += 20
		tr.seen["restore"]++
	}
}
