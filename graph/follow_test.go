package graph_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// The table wide holds 16 MiB, or 4 where that is enough.
// Each run of the graph step counts a variable up, and appends the count to both tables.
const (
	wideRows  = 128
	fewRows   = 32
	wideBytes = 128 << 10
)

func steppedRig(r *graphtest.Rig, rows int) *graphtest.Rig {
	r.Make("table/wide", fmt.Sprintf(`{"capacity": %d, "fields": {"x": {"dtype": "int64"}, "pad": {"dtype": "uint8", "shape": [%d], "default": 7}}}`,
		rows, wideBytes))
	r.Make("table/ranked", `{"capacity": 5000, "sampler": {"kind": "prioritized"}, "fields": {"x": {"dtype": "int64"}}}`)
	r.Make("variable/count", `{"dtype": "int64"}`)
	r.Make("graph/step", `{"nodes": [{"id": "n", "op": "assign_add", "variable": "count", "in": [1]},
		{"id": "a", "op": "append", "table": "wide", "in": {"x": "n.old"}}, {"id": "b", "op": "append", "table": "ranked", "in": {"x": "n.old"}}]}`)
	for range rows {
		r.Do("graph/step/run", "")
	}
	return r
}

// checkOneCommit fails unless the tables and the variable have had the same steps, and returns how many.
func checkOneCommit(t *testing.T, r *graphtest.Rig) int {
	t.Helper()
	count := int(r.Do("variable/count/get", "").Numbers("value")[0])
	for _, table := range []string{"wide", "ranked"} {
		capacity := int(r.Info("table/" + table).Numbers("capacity")[0])
		var want []float64
		for id := max(0, count-capacity); id < count; id++ {
			want = append(want, float64(id))
		}
		if rows := r.Do("table/"+table+"/scan?fields=x&n=5000", ""); !slices.Equal(rows.Numbers("x"), want) || !slices.Equal(rows.Numbers("_id"), want) {
			t.Fatalf("after %d steps, %s has %s under the ids %s", count, table, rows["x"], rows["_id"])
		}
	}
	return count
}

// keepStepping runs some actors until stop is called, which returns the longest that a step took.
func keepStepping(t *testing.T, r *graphtest.Rig, actors int, rest time.Duration) (stop func() time.Duration) {
	ctx, cancel := context.WithCancel(t.Context())
	longest := make([]time.Duration, actors)
	var group sync.WaitGroup
	for i := range actors {
		group.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(rest) {
				began := time.Now()
				if _, err := r.Try(t.Context(), "graph/step/run", ""); err != nil {
					t.Error(err)
					return
				}
				longest[i] = max(longest[i], time.Since(began))
			}
		})
	}
	return func() time.Duration {
		cancel()
		group.Wait()
		return slices.Max(longest)
	}
}

// readSlowly takes a checkpoint, and restores it elsewhere as it comes. It pauses after each MiB.
func readSlowly(t *testing.T, r *graphtest.Rig, pause func(mebibytes int) time.Duration) (_ *graphtest.Rig, bytes int, err error) {
	other := graphtest.On(t, host.New(0), graph.Limits{})
	restoration, err := other.NewRestoration(t.Context(), nil, graph.RestoreOptions{})
	r.Check(err)
	defer restoration.Close()
	err = r.Checkpoint(t.Context(), nil, nil, func(set *effect.Set) error {
		for _, change := range set.Changes {
			before := bytes >> 20
			if bytes += change.Bytes(); bytes>>20 > before {
				time.Sleep(pause(bytes >> 20))
			}
		}
		return restoration.Apply(set)
	})
	if err == nil {
		r.Check(restoration.Finish())
		_, err = restoration.Publish()
	}
	return other, bytes, err
}

// inBubble gives a test a clock that moves only while all wait, so that the rates in it are exact.
func inBubble(t *testing.T, rows int, test func(*testing.T, *graphtest.Rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, steppedRig(graphtest.On(t, host.New(0), graph.Limits{}), rows)) })
}

func TestWritersThatTheReaderKeepsUpWithNeverWait(t *testing.T) {
	inBubble(t, wideRows, func(t *testing.T, r *graphtest.Rig) {
		stop := keepStepping(t, r, 1, 4*time.Millisecond) // a third of the reader's rate
		restored, _, err := readSlowly(t, r, func(int) time.Duration { return 10 * time.Millisecond })
		r.Check(err)
		if longest := stop(); longest > 0 || checkOneCommit(t, restored) < wideRows+40 {
			t.Errorf("a step took %v, and the checkpoint has %d steps", longest, checkOneCommit(t, restored))
		}
	})
}

func TestACheckpointEndsAlthoughWritersOutrunItsReader(t *testing.T) {
	inBubble(t, wideRows, func(t *testing.T, r *graphtest.Rig) {
		stop := keepStepping(t, r, 3, time.Millisecond) // four times the reader's rate
		restored, bytes, err := readSlowly(t, r, func(int) time.Duration { return 10 * time.Millisecond })
		r.Check(err)
		checkOneCommit(t, restored)
		if longest := stop(); longest == 0 || longest > 50*time.Millisecond || bytes > 4*wideRows*wideBytes {
			t.Errorf("a step took %v, and the checkpoint has %d bytes", longest, bytes)
		}
	})
}

func TestAStalledReaderHoldsWritersUpOnlyBriefly(t *testing.T) {
	inBubble(t, wideRows, func(t *testing.T, r *graphtest.Rig) {
		stop := keepStepping(t, r, 1, 20*time.Millisecond)
		var during float64
		restored, _, err := readSlowly(t, r, func(mebibytes int) time.Duration {
			if mebibytes == 22 { // in the second pass, while the writer is being slowed
				during = -r.Do("variable/count/get", "").Numbers("value")[0]
				time.Sleep(2500 * time.Millisecond)
				during += r.Do("variable/count/get", "").Numbers("value")[0]
			}
			return 150 * time.Millisecond
		})
		r.Check(err)
		checkOneCommit(t, restored)
		if longest := stop(); longest < 300*time.Millisecond || longest > 500*time.Millisecond || during < 100 {
			t.Errorf("a step took %v, and there were %v during the stall", longest, during)
		}
	})
}

func TestAReaderThatCanNeverCatchUpIsToldSo(t *testing.T) {
	inBubble(t, fewRows, func(t *testing.T, r *graphtest.Rig) {
		stop := keepStepping(t, r, 1, 20*time.Millisecond)
		_, _, err := readSlowly(t, r, func(int) time.Duration { return 800 * time.Millisecond })
		if r.Refused(err, fault.Unavailable, "too slowly"); stop() > 500*time.Millisecond {
			t.Error("a step waited for longer than a stall allows")
		}
	})
}

func TestATransferIsThrottledOnlyWhileRequestsAreComing(t *testing.T) {
	inBubble(t, wideRows, func(t *testing.T, r *graphtest.Rig) {
		took := func(requests bool) (checkpoint, restore time.Duration) {
			var saved graphtest.Journal
			began := time.Now()
			r.Check(r.Checkpoint(t.Context(), nil, nil, func(set *effect.Set) error {
				if requests {
					r.Do("variable/count/get", "")
				}
				return saved.Keep(set)
			}))
			checkpoint, began = time.Since(began), time.Now()
			restoration, err := r.NewRestoration(t.Context(), nil, replacing)
			r.Check(err)
			defer restoration.Close()
			for _, set := range saved.Sets {
				if r.Check(restoration.Apply(set)); requests {
					r.Do("variable/count/get", "")
				}
			}
			return checkpoint, time.Since(began)
		}
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
		if checkpoint, restore := took(false); checkpoint+restore > 0 {
			t.Errorf("with no requests they rested for %v and %v", checkpoint, restore)
		}
		const want = time.Second / 16 // for 16 MiB
		if checkpoint, restore := took(true); (checkpoint-want).Abs() > want/10 || (restore-want).Abs() > want/10 {
			t.Errorf("with requests they rested for %v and %v, want %v", checkpoint, restore, want)
		}
	})
}

func TestTrafficGoesOnThroughCheckpointsAndRestores(t *testing.T) {
	r := steppedRig(graphtest.New(t), fewRows)
	stop := keepStepping(t, r, 3, 2*time.Millisecond)
	ctx, cancel := context.WithCancel(t.Context())
	var trainers sync.WaitGroup
	for _, request := range [][2]string{{"table/wide/sample?n=1&fields=x", ""}, {"table/ranked/sample?n=8", `{"_id": [1, 130], "_priority": [2, 3]}`}} {
		trainers.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
				if _, err := r.Try(t.Context(), request[0], request[1]); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for range 3 {
		saved, other := r.TakeCheckpoint(nil), graphtest.New(t)
		r.Check(other.RestoreCheckpoint(saved, graph.RestoreOptions{}))
		checkOneCommit(t, other)
		r.Check(r.RestoreCheckpoint(saved, replacing))
	}
	cancel()
	trainers.Wait()
	stop()
	checkOneCommit(t, r)
}
