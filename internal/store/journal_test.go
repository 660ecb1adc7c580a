package store

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// inBubble runs test on a fake clock, with the real tuning. Its tables are on the host, which has no threads of its own.
func inBubble(t *testing.T, test func(*testing.T, *rig, *fakeDisk)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, &rig{t: t, device: host.New(1 << 40), tuning: defaultTuning}, newFakeDisk())
	})
}

// gate holds one kind of operation, on files whose names start with prefix, until the channel is closed.
func (d *fakeDisk) gate(op, prefix string) (chan struct{}, *atomic.Int64) {
	opened, arrivals := make(chan struct{}), new(atomic.Int64)
	d.intercept(func(got, name string) error {
		if got == op && strings.HasPrefix(name, prefix) {
			arrivals.Add(1)
			<-opened
		}
		return nil
	})
	return opened, arrivals
}

var (
	definePlain = define(graph.Table, "plain", `{"capacity": 1000, `+numbers+`}`)
	appendOne   = post("table/plain/append", `{"x": 1}`)
)

func (s *server) rows() int {
	return strings.Count(must(call(s.Engine, "table/plain/scan?n=100000", "")), ",")/2 + 1
}

func TestWritersUnderAlwaysShareOneSync(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		r.options.SyncAlways = true
		s := r.start(d)
		defer s.mustStop(t)
		s.run(t, definePlain)
		opened, syncs := d.gate("sync", "log-")
		var acked atomic.Int64
		for range 20 {
			go func() {
				if appendOne(s.Engine) == nil {
					acked.Add(1)
				}
			}()
		}
		synctest.Wait()
		if logged := len(recordStarts(d.contents()[segmentName(1)])) - 2; logged != 20 || acked.Load() != 0 {
			t.Errorf("during a sync %d appends were logged and %d acknowledged, want 20 and 0", logged, acked.Load())
		}
		close(opened)
		synctest.Wait()
		if acked.Load() != 20 || syncs.Load() > 2 {
			t.Errorf("%d appends took %d syncs, want 20 and at most 2", acked.Load(), syncs.Load())
		}
	})
}

func TestRecordsGoOnDuringASyncAndASwitchOfSegments(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		s := r.start(d)
		s.run(t, definePlain)
		opened, syncs := d.gate("sync", "")
		var slow sync.WaitGroup
		slow.Go(func() { _ = s.Sync() })
		slow.Go(func() { _ = s.store.log.rotate() })
		synctest.Wait()
		if s.run(t, appendOne); syncs.Load() != 2 {
			t.Errorf("%d syncs are waiting, want 2", syncs.Load())
		}
		close(opened)
		slow.Wait()
		s.run(t, appendOne)
		want := s.state()
		check(t, s.stop())
		sameState(t, r.restored(d.powerLoss(rand.New(rand.NewPCG(0, 0)), 0)), want)
	})
}

func TestIntervalLosesAtMostASecondHoweverSlowTheDisk(t *testing.T) {
	for _, syncTime := range []time.Duration{0, 300 * time.Millisecond, 4 * time.Second} {
		inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
			s := r.start(d)
			defer s.mustStop(t)
			s.run(t, definePlain, appendOne)
			check(t, s.Sync())
			d.intercept(func(op, name string) error {
				if op == "sync" && name != markerName {
					time.Sleep(syncTime)
				}
				return nil
			})
			const pause = 70 * time.Millisecond
			began, times := time.Now(), []time.Time{{}}
			for range 60 {
				times = append(times, time.Now())
				s.run(t, appendOne)
				back := r.start(d.powerLoss(rand.New(rand.NewPCG(0, 0)), 0))
				if kept := back.rows(); kept < len(times) && time.Since(times[kept]) > time.Second {
					t.Errorf("syncs of %v: a row from %v before an acknowledgement was lost", syncTime, time.Since(times[kept]))
				}
				check(t, back.stop())
				time.Sleep(pause)
			}
			if waited := time.Since(began) - 60*pause; (waited > 0) != (syncTime > time.Second) {
				t.Errorf("syncs of %v: the writer waited for %v", syncTime, waited)
			}
		})
	}
}

func TestAFailedSyncStopsTheEngineAndIsNotRetried(t *testing.T) {
	inBubble(t, func(t *testing.T, r *rig, d *fakeDisk) {
		s := r.start(d)
		s.run(t, definePlain)
		var syncs atomic.Int64
		d.intercept(func(op, _ string) error {
			if op == "sync" && syncs.Add(1) == 1 {
				return errInjected
			}
			return nil
		})
		<-s.Stopped()
		time.Sleep(time.Minute)
		for what, err := range map[string]error{"Err": s.Err(), "append": appendOne(s.Engine), "Sync": s.Sync(), "snapshot": s.snapshot()} {
			if !errors.Is(err, fault.Unavailable) {
				t.Errorf("%s gave %v", what, err)
			}
		}
		if err := s.stop(); !errors.Is(err, errInjected) || syncs.Load() != 1 {
			t.Errorf("after %d syncs Close gave %v", syncs.Load(), err)
		}
	})
}

func TestARecordThatCannotBeTakenBackStopsTheEngine(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	s := r.start(d)
	s.run(t, definePlain)
	want := s.state()
	d.intercept(func(string, string) error { return errInjected })
	if err := appendOne(s.Engine); !errors.Is(err, fault.Unavailable) {
		t.Errorf("the append gave %v", err)
	}
	<-s.Stopped()
	if s.stop() == nil {
		t.Error("Close reported no error")
	}
	sameState(t, r.restored(d.killed()), want)
}

func TestAFullDiskRefusesEveryChangeUntilThereIsRoom(t *testing.T) {
	eachPolicy(t, func(t *testing.T, r *rig) {
		d := newFakeDisk()
		s := r.start(d)
		for i, step := range workload {
			before, files := s.state(), d.contents()
			used, _, _ := d.usage()
			d.setRoom(used + 20)
			for _, err := range []error{step(s.Engine), s.snapshot()} {
				if fault.CodeOf(err) != fault.OutOfSpace {
					t.Fatalf("step %d on a full disk: %v", i, err)
				}
			}
			sameState(t, s.state(), before) // which takes plain samples
			if !maps.EqualFunc(d.contents(), files, bytes.Equal) {
				t.Fatalf("step %d changed the files", i)
			}
			d.setRoom(0)
			s.run(t, step)
		}
		want := s.state()
		check(t, s.stop())
		sameState(t, withoutEpochs(want), model()[len(workload)])
		used, _, _ := d.usage()
		d.setRoom(used)
		sameState(t, r.restored(d), want)
	})
}

func TestAClosedStoreRefusesChangesAndHasSyncedTheRest(t *testing.T) {
	r, d := newRig(t), newFakeDisk()
	s := r.start(d)
	defer s.Close()
	s.run(t, definePlain, appendOne)
	position := must(s.store.Record(&effect.Set{}))
	check(t, s.store.Close())
	for _, err := range []error{appendOne(s.Engine), s.snapshot()} {
		if !errors.Is(err, fault.Unavailable) {
			t.Errorf("after Close: %v", err)
		}
	}
	check(t, errors.Join(s.store.AwaitDurable(position), s.store.Sync(), s.store.Close()))
	sameState(t, r.restored(d.powerLoss(rand.New(rand.NewPCG(0, 0)), 0)), s.state())
}
