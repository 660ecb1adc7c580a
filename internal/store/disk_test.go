package store

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

func TestADirectoryWrittenOnOneDeviceOpensOnTheOther(t *testing.T) {
	rigs := []*rig{newRig(t), {t: t, device: host.New(1 << 40), tuning: quiet}}
	for first := range rigs {
		dir := disk(filepath.Join(t.TempDir(), "not yet", "made ✓") + string(filepath.Separator))
		s := rigs[first].start(dir)
		s.run(t, workload[:30]...)
		check(t, s.snapshot())
		s.run(t, workload[30:]...)
		want := s.state()
		check(t, s.stop())
		sameState(t, rigs[1-first].restored(dir), want)
	}
}

func TestASecondServerIsRefusedUntilTheFirstCloses(t *testing.T) {
	r, options := newRig(t), Options{Dir: t.TempDir()}
	first, second := r.engine(), r.engine()
	defer first.Close()
	defer second.Close()
	store := must(Open(t.Context(), first, options))
	if _, err := Open(t.Context(), second, options); !errors.Is(err, fault.Conflict) || !strings.Contains(err.Error(), "another server") {
		t.Errorf("the second server got %v", err)
	}
	reply := string(must(json.Marshal(must(store.Snapshot(t.Context())))))
	if !strings.HasPrefix(reply, `{"bytes":`) || !strings.Contains(reply, `"seconds":`) {
		t.Errorf("the reply is %s", reply)
	}
	check(t, store.Close())
	check(t, must(Open(t.Context(), second, options)).Close())
}

func TestBadOptionsAreRefusedByName(t *testing.T) {
	r, file := newRig(t), filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, nil, 0o600))
	for want, options := range map[string]Options{
		"path is empty":    {},
		"log factor is -1": {Dir: t.TempDir(), LogFactor: -1},
		file:               {Dir: file},
	} {
		engine := r.engine()
		if _, err := Open(t.Context(), engine, options); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		engine.Close()
	}
}

func TestForeignFilesAreLeftAlone(t *testing.T) {
	r, dir := newRig(t), disk(t.TempDir())
	check(t, os.Mkdir(dir.Path("lost+found"), 0))
	foreign := []string{".DS_Store", "log-0000000001.rr.bak", "log-1.rr", "log-+000000001.rr", "notes.tmp", "snapshot"}
	for _, name := range foreign {
		check(t, os.WriteFile(dir.Path(name), []byte(name), 0o600))
	}
	s := r.start(dir)
	s.run(t, workload...)
	check(t, s.snapshot())
	want := s.state()
	check(t, s.stop())
	check(t, os.WriteFile(dir.Path(snapshotTemp), []byte("ours, and stale"), 0o600))
	sameState(t, r.restored(dir), want)

	names := slices.Concat(foreign, []string{"lost+found", lockName, markerName, snapshotName, segmentName(2)})
	if slices.Sort(names); !slices.Equal(must(dir.List()), names) {
		t.Errorf("the directory holds %v, want %v", must(dir.List()), names)
	}
}

func TestAWriteTakesAnyNumberOfParts(t *testing.T) {
	dir := disk(t.TempDir())
	var parts [][]byte
	for i := range 3000 {
		parts = append(parts, bytes.Repeat([]byte{byte(i)}, i%5))
	}
	check(t, writeAtomically(dir, "parts", func(f file) error { return f.Write(3, parts...) }))
	if got := must(os.ReadFile(dir.Path("parts"))); !bytes.Equal(got[3:], slices.Concat(parts...)) {
		t.Errorf("the file's %d bytes are not the parts", len(got))
	}
}

// helper returns a command that runs the calling test again, with helperDir set.
func helper(t *testing.T, dir string) *exec.Cmd {
	command := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
	command.Env = append(os.Environ(), "REPLAYRING_TEST_DIR="+dir)
	return command
}

var helperDir = disk(os.Getenv("REPLAYRING_TEST_DIR"))

// count runs the graph "both" on the values of the variable "count", and prints each once it is acknowledged.
func count(t *testing.T, r *rig) {
	r.tuning = tuning{maxLag: 20 * time.Millisecond, syncBytes: 4 << 10, segmentBytes: 8 << 10, slack: 8 << 10}
	s := r.start(helperDir)
	for x := s.counted() + 1; ; x++ {
		s.run(t, post("graph/both/run", fmt.Sprintf(`{"x": %d}`, x)))
		fmt.Println(x)
	}
}

func (s *server) counted() int {
	var reply struct{ Value int }
	if err := json.Unmarshal([]byte(must(call(s.Engine, "variable/count/get", ""))), &reply); err != nil {
		panic(err)
	}
	return reply.Value
}

func TestAKilledProcessKeepsWhatItAcknowledgedAndFreesTheLock(t *testing.T) {
	r, dir := newRig(t), disk(t.TempDir())
	if helperDir != "" {
		count(t, r)
	}
	s := r.start(dir)
	s.run(t, workload[:16]...)
	check(t, s.stop())
	for round := range 4 {
		child := helper(t, string(dir))
		lines := bufio.NewScanner(must(child.StdoutPipe()))
		check(t, child.Start())
		var acked, seen int
		for ; lines.Scan(); seen++ {
			if _, err := fmt.Sscan(lines.Text(), &acked); err != nil {
				t.Errorf("the child said %q", lines.Text())
			}
			if seen == 500+137*round {
				if _, err := dir.Lock(); !errors.Is(err, fault.Conflict) {
					t.Errorf("locking beside a live server gave %v", err)
				}
				check(t, child.Process.Kill())
			}
		}
		_ = child.Wait() // it was killed
		s := r.start(dir)
		x := s.counted()
		if seen < 500 || x != acked && x != acked+1 {
			t.Errorf("%d runs were acknowledged, up to %d, and the count is %d", seen, acked, x)
		}
		for _, table := range []string{"plain", "ranked"} {
			var rows struct{ X []int }
			check(t, json.Unmarshal([]byte(must(call(s.Engine, "table/"+table+"/scan", ""))), &rows))
			if !slices.Equal(rows.X[len(rows.X)-4:], []int{x - 3, x - 2, x - 1, x}) {
				t.Errorf("the count is %d, and %s holds %v", x, table, rows.X)
			}
		}
		check(t, s.stop())
	}
}

// A copy made in the documented order, while changes and a switch of segments go on, is a committed prefix.
func TestALiveDirectoryCanBeBackedUp(t *testing.T) {
	h := newHistory(newRig(t))
	h.server = h.start(h.disk)
	defer h.server.mustStop(t)
	traffic := func() {
		for range 5 {
			h.commit()
		}
	}
	traffic()
	check(t, h.server.snapshot())
	traffic()
	check(t, h.server.store.log.rotate())
	before, files := h.acked, map[string][]byte{}
	back := func(names ...string) {
		for _, name := range names {
			files[name] = h.disk.contents()[name]
			traffic()
			check(t, errors.Join(h.server.store.log.rotate(), h.server.Sync()))
		}
	}
	back(snapshotName, markerName)
	back(h.disk.segments()...)
	h.prefix("the backup", h.restored(diskWith(files)), before, h.acked)
}

func TestNamesNeverBecomePaths(t *testing.T) {
	r, dir := newRig(t), disk(t.TempDir())
	s := r.start(dir)
	s.run(t, define(graph.Table, "CON", `{"capacity": 1, "fields": {"a/../../b": {"dtype": "int8"}}}`),
		post("table/CON/append?writer=a-b&seq=1", `{"a/../../b": 1}`))
	check(t, s.snapshot())
	want := s.state()
	check(t, s.stop())
	sameState(t, r.restored(dir), want)
	if names := must(dir.List()); !slices.Equal(names, []string{lockName, segmentName(2), snapshotName, markerName}) {
		t.Errorf("the directory holds %v", names)
	}
}
