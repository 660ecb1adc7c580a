package monitor

import (
	"flag"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

func init() {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

// rig is a monitor of an engine that has the table t.
type rig struct {
	*graphtest.Rig
	monitor *Monitor
}

func newRig(t testing.TB, definition string) rig {
	r := graphtest.New(t)
	r.Make("table/t", definition)
	return rig{r, New(r.Engine)}
}

func (r rig) look() Statistics {
	s, err := r.monitor.Statistics("t")
	r.Check(err)
	return s
}

func table(capacity int, more string) string {
	return fmt.Sprintf(`{"capacity": %d, "fields": {"x": {"dtype": "int64"}}%s}`, capacity, more)
}

func rows(n int) string { return `{"x": [` + strings.Repeat("0,", n-1) + `0]}` }

// filled returns the bins that are not empty, each as its lower edge and its count.
func (h *Histogram) filled() string {
	var filled []string
	for i, n := range h.Counts {
		if n > 0 {
			filled = append(filled, fmt.Sprintf("%.3g:%d", h.Edges[i], n))
		}
	}
	return strings.Join(filled, " ")
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestRatesAreRowsASecondAndOldOnesGo(t *testing.T) {
	r, seconds := newRig(t, table(100, "")), int64(1000)
	tick := func() {
		seconds += 2
		r.Check(r.monitor.record(func() time.Time { return time.Unix(seconds, 0) }))
	}
	r.Do("table/t/append", rows(50)) // as if restored, so in no rate
	tick()
	r.Do("table/t/append", rows(10))
	r.Do("table/t/sample?n=64", "")
	tick()
	tick()
	if got, want := r.look().Rates, []Rate{{1004, 5, 32}, {1006, 0, 0}}; !slices.Equal(got, want) {
		t.Errorf("got the rates %v, want %v", got, want)
	}
	for range keptRates {
		tick()
	}
	expect(t, "rates kept", len(r.look().Rates), keptRates)

	r.Check(r.Remove(graph.Table, "t"))
	r.Make("table/t", table(100, ""))
	tick()
	expect(t, "rates of a table that was made again", len(r.look().Rates), 0)
	r.Check(r.Remove(graph.Table, "t"))
	tick()
	expect(t, "tables remembered", len(r.monitor.tables), 0)
}

func TestAgeCountsTheRowsAppendedSince(t *testing.T) {
	r := newRig(t, table(24, `, "sampler": {"kind": "prioritized", "alpha": 1, "epsilon": 0}`))
	r.Do("table/t/append", `{"x": [0, 0, 0], "_priority": [0, 1, 0]}`)
	expect(t, "ages before any sample", len(r.look().Age.Counts), 0)
	r.Do("table/t/sample?n=8", "")
	r.Do("table/t/append", `{"x": [0, 0, 0, 0], "_priority": [0, 0, 0, 0]}`)
	r.Do("table/t/sample?n=8", "")
	r.Do("table/t/sample?n=8", "")
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "sample", "table": "t", "n": 1}, {"id": "c", "op": "check", "in": [false], "message": "undone"}]}`)
	r.Refuse("graph/g/run", "", fault.Aborted)
	expect(t, "ages", r.look().Age.filled(), "1:1 5:2")
}

func TestAQueuesAgeIsItsBacklog(t *testing.T) {
	r := newRig(t, table(8, `, "sampler": {"kind": "fifo"}`))
	for range 3 { // past the ring's seam
		r.Do("table/t/append", rows(5))
		r.Do("table/t/sample?n=1", "")
		r.Do("table/t/clear", "")
	}
	expect(t, "ages", r.look().Age.filled(), "4:3")
}

func TestPrioritiesAreThoseOfTheRowsHeld(t *testing.T) {
	r := newRig(t, table(4, `, "sampler": {"kind": "prioritized"}`))
	expect(t, "bins of an empty table", len(r.look().Priority.Counts), 0)
	r.Do("table/t/append", `{"x": [0, 0, 0, 0, 0, 0], "_priority": [1e9, 1e-9, 0, 1, 1, 16777216]}`)
	expect(t, "priorities", r.look().Priority.filled(), "0:1 1:2 8.39e+06:1")
	if newRig(t, table(4, "")).look().Priority != nil {
		t.Error("a uniform table has priorities")
	}
}

func TestASequenceTableShowsOnlyItsWindowsPriorities(t *testing.T) {
	r := newRig(t, table(8, `, "sampler": {"kind": "prioritized"}, "episodes": {"terminated": "", "truncated": ""},
		"sequence": {"length": 2, "stride": 2, "ends": "stop"}`))
	r.Do("table/t/append", `{"x": [0, 0, 0, 0, 0], "_stream": [1, 1, 1, 1, 1], "_priority": [3, 50, 3, 50, 50]}`)
	expect(t, "priorities", r.look().Priority.filled(), "3:2")
}

// fill fills a table with rows of two streams in turn. The odd rows have a priority of 100, and episodes are 50 rows long.
func fill(t testing.TB, n int) rig {
	r := newRig(t, fmt.Sprintf(`{"capacity": %d, "sampler": {"kind": "prioritized"}, "episodes": {"truncated": ""},
		"fields": {"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}}}`, n))
	const batch = 10_000
	rewards, priorities, streams, ends := make([]float32, batch), make([]float32, batch), make([]int64, batch), make([]bool, batch)
	for i := range batch {
		rewards[i], priorities[i], streams[i], ends[i] = 0.5, float32(1+i%2*99), int64(i%2), i%100 >= 98
	}
	add := r.Call("table/t/append", nil,
		graphtest.Vector("reward", tensor.Float32, rewards), graphtest.Vector("_priority", tensor.Float32, priorities),
		graphtest.Vector("_stream", tensor.Int64, streams), graphtest.Vector("terminated", tensor.Bool, ends))
	for range n/batch + 1 {
		add()
	}
	return r
}

func TestALargeTableIsProbedFairly(t *testing.T) {
	s := fill(t, 20*priorityProbes).look() // an even stride would meet only one stream
	low, high := s.Priority.Counts[0], s.Priority.Counts[bins-1]
	if low+high != priorityProbes || math.Abs(float64(low-high)) > 5*math.Sqrt(priorityProbes) {
		t.Errorf("got %d low and %d high priorities, want about half of %d each", low, high, priorityProbes)
	}
	expect(t, "whole episodes", s.Whole, 1000)
}

func TestEveryValueFallsInItsBin(t *testing.T) {
	check := func(t *rapid.T, h *Histogram, values []float64) {
		total := 0
		for i, n := range h.Counts {
			inside := slices.DeleteFunc(slices.Clone(values), func(v float64) bool { return v < h.Edges[i] || v >= h.Edges[i+1] })
			if total += n; n != len(inside) || h.Edges[i] >= h.Edges[i+1] {
				t.Fatalf("bin %d of %v holds %v", i, h, inside)
			}
		}
		if total != len(values) || len(h.Counts) > bins+1 {
			t.Fatalf("%v does not hold %v", h, values)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		var priorities, ages []float64
		for _, p := range rapid.SliceOf(rapid.Float32Range(0, math.MaxFloat32)).Draw(t, "priorities") {
			priorities = append(priorities, float64(p))
		}
		for _, age := range rapid.SliceOf(rapid.Int32Min(0)).Draw(t, "ages") {
			ages = append(ages, float64(age))
		}
		check(t, logHistogram(priorities), priorities)
		check(t, evenHistogram(ages, int64(rapid.Int32Min(0).Draw(t, "size"))), ages)
	})
}

func TestCountingARequestAllocatesNothing(t *testing.T) {
	m := NewMetrics(func() State { return State{} }, slog.Default())
	if n := testing.AllocsPerRun(100, func() { m.Observe("POST", "/v1/tables/{name}/sample", time.Now(), nil) }); n > 0 {
		t.Errorf("got %v allocations", n)
	}
}

// BenchmarkLook times how long a look holds the lock of a table of 10,000,000 rows.
func BenchmarkLook(b *testing.B) {
	r := fill(b, 10_000_000)
	for b.Loop() {
		r.Check(r.Inspect("t", func(t inspect.Table) error {
			t.Ages()
			t.Priorities(priorityProbes)
			t.Episodes()
			return nil
		}))
	}
}
