package buffer_test

import (
	"context"
	"reflect"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// start goes on with a new engine that has replayed some sets. Like a new process, it has a clock of its own.
func (tr *trial) start(sets ...*effect.Set) {
	tr.Rig, tr.clock = graphtest.WithClock(tr.t, tr.device)
	tr.journal, tr.restored = tr.Restore(sets...), tr.next
}

// restart goes on with an engine that has only replayed the journal, or a dump, and must give the same batches.
func (tr *trial) restart() {
	sets := tr.journal.Sets
	if tr.chance(2) {
		var dump graphtest.Journal
		tr.Check(tr.Dump(context.Background(), func() error { return nil }, dump.Keep))
		sets = dump.Sets
	}
	tr.restartFrom(sets)
}

// restartFromBusyDump changes the table between the parts of a dump, and replays the journal of that time on top.
func (tr *trial) restartFromBusyDump(changes ...func()) {
	var dump graphtest.Journal
	cut := len(tr.journal.Sets)
	tr.Check(tr.Dump(context.Background(), func() error { return nil }, func(part *effect.Set) error {
		err := dump.Keep(part)
		pick(tr.random, changes...)()
		return err
	}))
	tr.restartFrom(append(dump.Sets, tr.journal.Sets[cut:]...))
}

func (tr *trial) restartFrom(sets []*effect.Set) {
	old := tr.Rig
	tr.start(sets...)
	tr.sampled = int(tr.Info("table/t").Numbers("sampled")[0]) // the count of plain samples may fall back
	if total, _ := tr.masses(tr.starts(tr.capacity)); total > 0 && tr.kind != "fifo" && !tr.limited {
		if was, is := old.Do("table/t/sample?n=20&seed=7", ""), tr.Do("table/t/sample?n=20&seed=7", ""); !reflect.DeepEqual(was, is) {
			tr.t.Fatalf("a seed gave %s, and after a restart %s", was, is)
		}
		tr.sampled += 20
		tr.seen["restart"]++
	}
}

// rewind appends rows to a copy of the table, and goes on from a start-up that lacks them. Their ids must find nothing,
// whatever is appended next, and a request that names them as acknowledged must end the streams.
func (tr *trial) rewind() {
	lost := graphtest.On(tr.t, tr.device, graph.Limits{})
	lost.Restore(tr.journal.Sets...)
	before, first := lost.Timeline("table/t"), tr.next
	tr.restart()
	if tr.kind == "fifo" && tr.room() == 0 {
		return
	}
	_, members := tr.newRows(1)
	lost.Do("table/t/append?writer=lost&seq=0", "{"+members+"}")
	if tr.chance(2) {
		tr.Do("table/t/scan?after=lost:0", "")
		for stream := range tr.streams {
			tr.cutBelow(tr.restored, stream)
		}
	}
	tr.appendRows()
	ids := `{"_id": ` + list([]int{first - 1, first}) + `}`
	tr.compareRows(tr.Do("table/t/get?epoch="+before, ids), []*row{tr.find(first - 1), nil}, "_found", "x")
	tr.compareRows(tr.Do("table/t/remove?epoch="+lost.Timeline("table/t"), ids), []*row{nil, nil}, "_found")
	tr.compareRows(tr.Do("table/t/get?epoch="+tr.Timeline("table/t"), ids), []*row{tr.find(first - 1), tr.find(first)}, "_found", "x")
	if tr.find(first) != nil {
		tr.seen["lost id"]++
	}
}
