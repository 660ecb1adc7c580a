package store

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

func TestFailedSnapshotsLeaveNoFilesAndLoseNothing(t *testing.T) {
	r, d, random := newRig(t), newFakeDisk(), rand.New(rand.NewPCG(1, 1))
	s := r.start(d)
	defer s.mustStop(t)
	fail := func() {
		d.intercept(func(op, name string) error {
			if op == "sync" && name == snapshotTemp {
				return errDiskFull
			}
			return nil
		})
		if err := s.snapshot(); fault.CodeOf(err) != fault.OutOfSpace {
			t.Fatalf("the snapshot gave %v", err)
		}
		d.intercept(nil)
	}
	for _, step := range workload { // a snapshot after one that failed is right, whatever came between them
		fail()
		s.run(t, step)
		check(t, s.snapshot())
		sameState(t, r.restored(d.killed()), s.state())
	}
	for range 50 {
		_ = churn(random)(s.Engine) // a queue may not be ready
		fail()
	}
	if names := must(d.List()); len(names) > 5 {
		t.Errorf("the failures left %v", names)
	}
	sameState(t, r.restored(d.killed()), s.state())
	check(t, s.snapshot())
	sameState(t, r.restored(d.killed()), s.state())
}

// From each operation of a snapshot on, in turn, nothing that needs a descriptor or room can be had.
func TestRunningOutAnywhereInASnapshotFailsOnlyTheSnapshot(t *testing.T) {
	for lack, needs := range map[error]func(op, name string) bool{
		syscall.EMFILE: func(op, name string) bool { return op == "open" || op == "list" || op == "sync" && name == "" },
		errDiskFull: func(op, name string) bool {
			_, isLog := segmentNumber(name)
			return !isLog && slices.Contains([]string{"open", "write", "rename", "sync"}, op)
		},
	} {
		failures := 0
		for from, reached := 0, true; reached; from++ {
			r, d := newRig(t), newFakeDisk()
			s := r.start(d)
			s.run(t, definePlain, appendOne)
			left := from
			d.intercept(func(op, name string) error {
				if left--; left < 0 && needs(op, name) {
					return lack
				}
				return nil
			})
			if err := s.snapshot(); fault.CodeOf(err) == fault.OutOfSpace {
				failures++
			} else {
				check(t, err)
			}
			reached = left < 0
			s.run(t, appendOne)
			check(t, s.Sync())
			d.intercept(nil)
			if names := must(d.List()); slices.ContainsFunc(names, isTemp) || len(d.segments()) > 2 {
				t.Errorf("%v from operation %d on left %v", lack, from, names)
			}
			for _, chance := range []float64{0, 0.5, 1} {
				sameState(t, r.restored(d.powerLoss(rand.New(rand.NewPCG(uint64(from), 0)), chance)), s.state())
			}
			check(t, s.snapshot())
			check(t, s.stop())
			if _, _, handles := d.usage(); handles != 0 || len(d.segments()) != 1 {
				t.Errorf("%v from operation %d on: %d open files among %v", lack, from, handles, must(d.List()))
			}
		}
		if failures < 10 {
			t.Errorf("%v failed only %d snapshots", lack, failures)
		}
	}
}
