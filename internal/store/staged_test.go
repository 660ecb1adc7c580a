package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
)

func (d *fakeDisk) stagedFiles() []string {
	return slices.DeleteFunc(must(d.List()), func(name string) bool {
		_, isStaged := stagedNumber(name)
		return !isStaged
	})
}

// readerThat calls between before each read of some bytes.
type readerThat struct {
	data    []byte
	between func()
}

func (r *readerThat) Read(into []byte) (int, error) {
	if len(r.data) == 0 {
		return 0, io.EOF
	}
	r.between()
	n := copy(into, r.data[:min(len(r.data), 700)])
	r.data = r.data[n:]
	return n, nil
}

// startWithWorkload returns a server that has run the workload and has no staged file, and an earlier checkpoint of it.
func startWithWorkload(r *rig, d *fakeDisk) (*server, []byte) {
	s := r.start(d)
	s.run(r.t, workload[:20]...)
	saved := checkpointOf(s.Engine)
	s.run(r.t, workload[20:]...)
	check(r.t, s.snapshot())
	return s, saved
}

func TestARestoreIsWholeWhateverSnapshotsAndKillsComeDuringIt(t *testing.T) {
	r, d, random := newRig(t), newFakeDisk(), rand.New(rand.NewPCG(7, 7))
	s, saved := startWithWorkload(r, d)
	defer s.mustStop(t)
	var whileStaged int
	check(t, restoreCheckpoint(s.Engine, &readerThat{saved, func() {
		_ = churn(random)(s.Engine) // a queue may not be ready
		if random.IntN(2) == 0 {
			check(t, s.snapshot())
		}
		killed := d.killed()
		whileStaged += len(killed.stagedFiles())
		sameState(t, r.restored(killed), s.state())
		if left := killed.stagedFiles(); len(left) > 0 {
			t.Errorf("a restart left %v", left)
		}
	}}))
	if whileStaged < 3 {
		t.Errorf("only %d kills found a staged file", whileStaged)
	}
	sameState(t, r.restored(d.killed()), s.state())
	if check(t, s.snapshot()); len(d.stagedFiles()) > 0 {
		t.Errorf("a snapshot left %v", d.stagedFiles())
	}
	sameState(t, r.restored(d.killed()), s.state())
}

func TestAFailedRestoreGivesItsMemoryAndItsDiskSpaceBack(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	r.tuning.syncBytes = 512
	s, saved := startWithWorkload(r, d)
	defer s.mustStop(t) // after which the device must have all its memory back
	want, files := s.state(), must(d.List())
	fails := func(from io.Reader, code fault.Code) {
		t.Helper()
		if err := restoreCheckpoint(s.Engine, from); err == nil || fault.CodeOf(err) != code {
			t.Fatalf("got %v, want %s", err, code)
		}
		d.intercept(nil)
		d.setRoom(0)
		if sameState(t, s.state(), want); !slices.Equal(must(d.List()), files) {
			t.Errorf("the directory holds %v, want %v", must(d.List()), files)
		}
	}
	fails(bytes.NewReader(saved[:len(saved)-1]), fault.Malformed)
	fails(io.MultiReader(bytes.NewReader(saved[:len(saved)-100]), iotest.ErrReader(fault.Unavailable)), fault.Unavailable)

	used, _, _ := d.usage()
	d.setRoom(used + 1000)
	fails(bytes.NewReader(saved), fault.OutOfSpace)

	d.intercept(func(op, name string) error {
		if _, isStaged := stagedNumber(name); isStaged && op == "sync" {
			return errDiskFull
		}
		return nil
	})
	fails(bytes.NewReader(saved), fault.OutOfSpace)
}

func TestADamagedStagedFileStopsStartUpWithAWayForward(t *testing.T) {
	h := finished(t)
	name := h.disk.stagedFiles()[0]
	sound := h.disk.contents()[name]
	for i, damage := range []func(files map[string][]byte){
		func(files map[string][]byte) { delete(files, name) },
		func(files map[string][]byte) { files[name] = sound[:slices.Max(recordStarts(sound))] },
		func(files map[string][]byte) { files[name][20]++ },
		func(files map[string][]byte) { files[name][len(sound)-1]++ },
	} {
		files := h.disk.contents()
		damage(files)
		_, message := h.refuses(files, slices.Max(h.disk.segments()))
		if commits := h.followAdvice(files, message); !strings.Contains(message, name) || commits < 0 || commits >= len(workload) {
			t.Errorf("damage %d left %d commits: %s", i, commits, message)
		}
	}
}

// wide has so many rows, all with one value, and stores a little more than 1 KiB for each.
func wide(rows int) []step {
	return []step{
		define(graph.Table, "wide", fmt.Sprintf(`{"capacity": %d, "fields": {"x": {"dtype": "int64"}, "pad": {"dtype": "uint8", "shape": [1024], "default": 7}}}`, rows)),
		post("table/wide/append", `{"x": [`+strings.Repeat("1,", rows-1)+`1]}`),
	}
}

func TestRepeatedRestoresKeepTheDirectoryWithinItsBound(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	r.options.LogFactor, r.tuning = 1, tuning{maxLag: time.Hour, syncBytes: 1 << 40, segmentBytes: 1 << 40, slack: 4 << 10}
	s := r.start(d)
	defer s.mustStop(t)
	s.run(t, slices.Repeat([]step{restoreFrom(wide(64)...)}, 30)...)
	// The bound, a restore that found the log just within it, and one in progress.
	if _, peak, _ := d.usage(); peak > (1+3+2)*s.Bytes()+2*r.tuning.slack {
		t.Errorf("the directory reached %d bytes for tables of %d", peak, s.Bytes())
	}
	sameState(t, r.restored(d.killed()), s.state())
}

func TestWhatWasReplacedNeedsNoMemoryAtStartUp(t *testing.T) {
	d := newFakeDisk()
	s := newRig(t).start(d)
	s.run(t, wide(1000)...)
	check(t, s.snapshot())
	s.run(t, restoreFrom(wide(900)...), restoreFrom(wide(2)...))
	check(t, s.stop())

	small := graph.New(graph.Config{Host: host.New(256 << 10)})
	defer small.Close()
	check(t, must(open(t.Context(), small, d, Options{}, quiet)).Close())
	if got := pick(must(call(small, "table/wide/scan", "")), "x"); got != "[1,1]" {
		t.Errorf("the table has %s", got)
	}
}

func TestAClosedStoreRefusesARestoreThatWasUnderWay(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	s, saved := startWithWorkload(r, d)
	defer s.Close()
	want := s.state()
	err := restoreCheckpoint(s.Engine, &readerThat{saved, func() {
		if len(d.stagedFiles()) > 0 {
			check(t, s.store.Close())
		}
	}})
	if _, _, handles := d.usage(); !errors.Is(err, fault.Unavailable) || handles > 0 {
		t.Errorf("got %v and %d open files, want unavailable and none", err, handles)
	}
	sameState(t, r.restored(d), want)
}
