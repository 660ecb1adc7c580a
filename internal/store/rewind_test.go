package store

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/replayring/replayring/graph"
)

func TestStreamsEndOnlyIfTheSyncMarkerIsMissing(t *testing.T) {
	for missing, want := range map[bool]string{false: "1", true: "0"} {
		r, dir := newRig(t), t.TempDir()
		s := r.start(disk(dir))
		s.run(t, define(graph.Table, "t", `{"capacity": 9, "sequence": {"length": 2}, `+transitions+`}`), post("table/t/append", moves(0, "a")))
		s.mustStop(t)
		if missing {
			check(t, os.Remove(filepath.Join(dir, markerName)))
		}
		r.start(disk(dir)).mustStop(t) // the gap must outlast the start-up that found the marker missing
		s = r.start(disk(dir))
		s.run(t, post("table/t/append", moves(1, "a")))
		if got := pick(string(must(s.Describe(graph.Table, "t")).JSON), "ready"); got != want {
			t.Errorf("with the marker missing %t, %s windows join the two rows, want %s", missing, got, want)
		}
		s.mustStop(t)
	}
}
