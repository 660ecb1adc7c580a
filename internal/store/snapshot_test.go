package store

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
)

const snapshotTemp = snapshotName + tempSuffix

func TestARestartAfterAnyStepChangesNothingLater(t *testing.T) {
	r := newRig(t)
	for _, every := range []int{1, 3, 1000} {
		d := newFakeDisk()
		for i, step := range workload {
			s := r.start(d)
			if got := withoutEpochs(s.state()); got != model()[i] {
				t.Fatalf("a snapshot every %d steps, after %d steps:%s", every, i, difference(got, model()[i]))
			}
			if s.run(t, step); (i+1)%every == 0 {
				check(t, s.snapshot())
			}
			check(t, s.stop())
		}
		sameState(t, withoutEpochs(r.restored(d)), model()[len(workload)])
	}
}

func TestAnyTrafficDuringASnapshotRestoresExactly(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(5, 5))
	var during int
	for round := range 150 / thinning {
		d := newFakeDisk()
		s := r.start(d)
		next := random.IntN(len(workload))
		s.run(t, workload[:next]...)
		burst := 1 + random.IntN(20)
		d.intercept(func(op, name string) error {
			for n := random.IntN(burst + 1); op == "write" && name == snapshotTemp && n > 0 && next < len(workload); n-- {
				if err := workload[next](s.Engine); err != nil {
					return err
				}
				next++
				during++
			}
			return nil
		})
		check(t, s.snapshot())
		want := s.state()
		check(t, s.stop())
		if got := r.restored(d.killed()); got != want {
			t.Fatalf("round %d:%s", round, difference(got, want))
		}
	}
	if during*thinning < 1000 {
		t.Errorf("only %d steps ran during snapshots", during)
	}
}

// churn returns a random change to the workload's tables, once it has run.
func churn(random *rand.Rand) step {
	n := random.IntN(200)
	var script []string
	for range 1 + random.IntN(4) {
		script = append(script, []string{"a", "a", "a", "b", "b", "c", "a.", "b/"}[random.IntN(8)])
	}
	table := []string{"episodes", "windows"}[random.IntN(2)]
	steps := []step{
		post("table/"+table+"/append", moves(n, strings.Join(script, " "))),
		feed(table, cut(int64(n%3)), moves(n, script[0])),
		post("table/frames/append", stacks(n%4, 1+n%3)),
		post("graph/both/run", fmt.Sprintf(`{"x": %d}`, n)),
		post("table/ranked/update", fmt.Sprintf(`{"_id": [%d], "_priority": [%d]}`, n, 1+n%7)),
		post("table/queue/append", fmt.Sprintf(`{"x": %d}`, n)),
		post("table/queue/sample?n=1", ""),
		post("table/"+[]string{table, "frames"}[n%2]+"/clear", ""),
	}
	return steps[random.IntN(len(steps)*8-7)/8] // clearing is rare
}

func TestConcurrentWritersAndSnapshotsRestoreExactly(t *testing.T) {
	eachPolicy(t, func(t *testing.T, r *rig) {
		r.tuning = tuning{maxLag: 4 * time.Millisecond, syncBytes: 2 << 10, segmentBytes: 4 << 10, slack: 4 << 10}
		d := newFakeDisk()
		s := r.start(d)
		s.run(t, workload...)
		for round := range uint64(20) {
			var group sync.WaitGroup
			for writer := range uint64(4) {
				group.Go(func() {
					random := rand.New(rand.NewPCG(round, writer))
					for i := range 60 {
						err := churn(random)(s.Engine)
						if err == nil && i == 45 {
							err = s.snapshot()
						}
						if err != nil && !errors.Is(err, fault.NotReady) {
							t.Error(err)
						}
					}
				})
			}
			group.Wait()
			want := s.state()
			check(t, s.stop())
			s = r.start(d)
			sameState(t, s.state(), want)
		}
		check(t, s.stop())
	})
}

func TestRequestsThatWaitTogetherShareTheNextSnapshot(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		s := r.start(d)
		defer s.mustStop(t)
		s.run(t, definePlain)
		opened, snapshots := d.gate("rename", snapshotName)
		ctx, cancel := context.WithCancel(t.Context())
		outcomes := make(chan error)
		go func() {
			_, err := s.store.Snapshot(ctx)
			outcomes <- err
		}()
		synctest.Wait()
		s.run(t, appendOne)
		for range 5 {
			go func() { outcomes <- s.snapshot() }()
		}
		synctest.Wait()
		cancel()
		if err := <-outcomes; !errors.Is(err, context.Canceled) {
			t.Errorf("the cancelled request gave %v", err)
		}
		close(opened)
		for range 5 {
			check(t, <-outcomes)
		}
		if names := must(d.List()); snapshots.Load() != 2 || !slices.Equal(names, []string{lockName, segmentName(3), snapshotName, markerName}) {
			t.Errorf("%d snapshots left %v", snapshots.Load(), names)
		}
		sameState(t, r.restored(diskWith(map[string][]byte{snapshotName: d.contents()[snapshotName]})), s.state())
	})
}

func TestCloseAbandonsASnapshotAndLosesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		s := r.start(d)
		s.run(t, workload...)
		want := s.state()
		opened, _ := d.gate("write", snapshotTemp)
		requests, closed := make(chan error, 2), make(chan error)
		for range 2 {
			go func() { requests <- s.snapshot() }()
			synctest.Wait()
		}
		go func() { closed <- s.stop() }()
		synctest.Wait()
		close(opened)
		check(t, <-closed)
		for range 2 {
			if err := <-requests; !errors.Is(err, fault.Unavailable) {
				t.Errorf("a request gave %v", err)
			}
		}
		if _, _, handles := d.usage(); handles != 0 || slices.Contains(must(d.List()), snapshotTemp) {
			t.Errorf("%d open files among %v", handles, must(d.List()))
		}
		sameState(t, r.restored(d), want)
	})
}

var appendMany = post("table/plain/append", `{"x": [`+strings.Repeat("1,", 99)+`1]}`)

func TestTheDirectoryStaysWithinItsBoundWhenWritersOutrunSnapshots(t *testing.T) {
	for _, factor := range []int{1, 4} {
		inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
			const writers, recordBytes = 3, 1000
			r.tuning.slack, r.options.LogFactor = 4000, factor
			s := r.start(d)
			defer s.mustStop(t)
			s.run(t, definePlain)
			d.intercept(func(op, name string) error {
				if op == "write" && name == snapshotTemp {
					time.Sleep(time.Second)
				}
				return nil
			})
			var group sync.WaitGroup
			for range writers {
				group.Go(func() {
					for range 400 {
						if err := appendMany(s.Engine); err != nil {
							t.Error(err)
						}
					}
				})
			}
			group.Wait()
			const small = 2 * (markerStride + headerSize) // the marker, headers and definitions
			bound := int64(factor+3)*s.Bytes() + 2*r.tuning.slack + writers*recordBytes + small
			_, peak, _ := d.usage()
			if written := s.store.end(); peak > bound || peak < bound/2 || written < 5*bound {
				t.Errorf("factor %d: %d bytes were logged with a peak of %d; the bound is %d", factor, written, peak, bound)
			}
		})
	}
}

func TestADefinitionPastTheBoundDoesNotBlockTheSnapshotThatItWaitsFor(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		r.tuning.slack = 10
		s := r.start(d)
		defer s.mustStop(t)
		s.run(t, define(graph.Graph, "one", `{"nodes": [{"id": "c", "op": "const", "dtype": "int8", "value": 1}], "outputs": {}}`))
		if synctest.Wait(); !strings.Contains(s.log.String(), "took a snapshot") {
			t.Errorf("the log says %q", s.log)
		}
	})
}

func TestWhileSnapshotsFailTheLogStopsAtItsBoundAndThenResumes(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		r.tuning.slack = 4000
		s := r.start(d)
		defer s.mustStop(t)
		s.run(t, definePlain, workload[2])
		var attempts atomic.Int64
		d.intercept(func(op, name string) error {
			if op == "sync" && name == snapshotTemp {
				attempts.Add(1)
				return errDiskFull
			}
			return nil
		})
		var err error
		for i := 0; err == nil && i < 1000; i++ {
			err = appendMany(s.Engine)
		}
		if bound := 5*s.Bytes() + 3*r.tuning.slack; fault.CodeOf(err) != fault.OutOfSpace || s.store.end() > bound {
			t.Fatalf("the log has %d bytes of %d, and the last append gave %v", s.store.end(), bound, err)
		}
		s.run(t, remove(graph.Table, "ranked"))
		if time.Sleep(10 * time.Second); attempts.Load() < 3 || attempts.Load() > 11 {
			t.Errorf("%d attempts in 10 seconds", attempts.Load())
		}
		d.intercept(nil)
		time.Sleep(3 * time.Second)
		s.run(t, appendMany)
		sameState(t, r.restored(d.killed()), s.state())
	})
}

func TestDeletingATableGivesItsDiskSpaceBack(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		r.tuning.slack = 4000
		s := r.start(d)
		defer s.mustStop(t)
		s.run(t, append([]step{definePlain}, slices.Repeat([]step{appendMany}, 10)...)...)
		check(t, s.snapshot())
		s.run(t, remove(graph.Table, "plain"))
		time.Sleep(time.Minute)
		if size, snapshots := len(d.contents()[snapshotName]), strings.Count(s.log.String(), "took a snapshot"); size > 200 || snapshots != 2 {
			t.Errorf("after %d snapshots the last has %d bytes", snapshots, size)
		}
	})
}

func TestRestoringLogsItsProgress(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		s := r.start(d)
		s.run(t, definePlain, appendMany)
		check(t, s.snapshot())
		s.run(t, appendMany)
		check(t, s.stop())
		d.intercept(func(op, _ string) error {
			if op == "read" {
				time.Sleep(time.Second)
			}
			return nil
		})
		s = r.start(d)
		defer s.mustStop(t)
		if log := s.log.String(); strings.Count(log, "msg=restoring percent=") != 2 || !strings.Contains(log, "msg=restored") {
			t.Error(log)
		}
	})
}
