package store

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
)

func TestWhatWasDeletedNeedsNoMemoryAtStartUp(t *testing.T) {
	const reads = `{"nodes": [{"id": "n", "op": "size", "table": "plain"}], "outputs": {"n": "n"}}`
	history := []step{
		define(graph.Table, "plain", `{"capacity": 1000000, `+numbers+`}`), appendMany, define(graph.Graph, "g", reads),
		define(graph.Variable, "large", `{"dtype": "int64", "shape": [1000000]}`), define(graph.Variable, "kept", `{"dtype": "int8", "value": 7}`),
		remove(graph.Graph, "g"), remove(graph.Table, "plain"), remove(graph.Variable, "large"),
		definePlain, appendOne, define(graph.Graph, "g", reads),
	}
	for snapshotAfter := range history {
		r, d := newRig(t), newFakeDisk()
		s := r.start(d)
		if s.run(t, history[:snapshotAfter]...); snapshotAfter > 0 {
			check(t, s.snapshot())
		}
		s.run(t, history[snapshotAfter:]...)
		want, unsynced := s.state(), d.killed()
		check(t, s.stop())
		r.device = host.New(1 << 20)
		sameState(t, r.restored(d), want)
		sameState(t, r.restored(unsynced), want)
	}
}

func TestARemovalBeyondATornRecordDoesNotCount(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	s := r.start(d)
	defer s.mustStop(t)
	s.run(t, definePlain, appendOne)
	check(t, s.store.log.flush())
	want := s.state()
	s.run(t, appendMany)
	torn := len(d.contents()[segmentName(1)]) - 100
	s.run(t, remove(graph.Table, "plain"))
	files := d.contents()
	copy(files[segmentName(1)][torn:], bytes.Repeat([]byte{0xff}, 8))
	sameState(t, r.restored(diskWith(files)), want)
}

func TestATableDeletedJustBeforeARestartGivesItsDiskSpaceBack(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		r.tuning.slack = 4000
		s := r.start(d)
		s.run(t, append([]step{definePlain}, slices.Repeat([]step{appendMany}, 10)...)...)
		check(t, s.snapshot())
		s.run(t, remove(graph.Table, "plain"))
		d = d.killed()
		s.mustStop(t)
		s = r.start(d)
		defer s.mustStop(t)
		if time.Sleep(time.Minute); len(d.contents()[snapshotName]) > 200 {
			t.Errorf("the snapshot still has %d bytes", len(d.contents()[snapshotName]))
		}
	})
}
