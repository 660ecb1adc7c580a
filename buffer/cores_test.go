package buffer_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// largeTable is a table that has wrapped round, in which x is a row's id. Its batches are large enough to be split.
type largeTable struct {
	*graphtest.Rig
	random     *rand.Rand
	priorities map[int64]float32 // nil unless it has them
}

const largeCapacity, largeRows = 20_000, 25_000

func newLargeTable(t *testing.T, options string, prioritized bool) *largeTable {
	l := &largeTable{Rig: graphtest.On(t, host.New(0), graph.Limits{}), random: rand.New(rand.NewPCG(1, 0))}
	l.Make("table/t", definition(largeCapacity, `"x": {"dtype": "int64"}`, options))
	ids, streams := make([]int64, largeRows), make([]int64, largeRows)
	for i := range ids {
		ids[i], streams[i] = int64(i), int64(i%3)
	}
	rows := []tensor.Tensor{graphtest.Vector("x", tensor.Int64, ids), graphtest.Vector("_stream", tensor.Int64, streams)}
	if prioritized {
		l.priorities = map[int64]float32{}
		rows = append(rows, l.newPriorities(ids))
	}
	l.Call("table/t/append", nil, rows...)()
	return l
}

func (l *largeTable) newPriorities(ids []int64) tensor.Tensor {
	priorities := make([]float32, len(ids))
	for i, id := range ids {
		priorities[i] = l.random.Float32() + 0.01
		l.priorities[id] = priorities[i]
	}
	return graphtest.Vector("_priority", tensor.Float32, priorities)
}

// sample returns the bytes of each result.
func (l *largeTable) sample(query string, update ...tensor.Tensor) map[string][]byte {
	results := map[string][]byte{}
	l.Call("table/t/sample?"+query, func(out []tensor.Tensor) {
		for _, t := range out {
			results[t.Name] = elem.Make(len(t.Data))
			copy(results[t.Name], t.Data)
		}
	}, update...)()
	return results
}

// expectWeights compares a batch of a table with alpha 0.5 and no epsilon with the definitions, for the default beta.
func (l *largeTable) expectWeights(t *testing.T, batch map[string][]byte, normalize string) {
	t.Helper()
	ids, total, leastInTable, leastInBatch := elem.View[int64](batch["_id"]), 0.0, math.Inf(1), math.Inf(1)
	mass := func(id int64) float64 { return math.Sqrt(float64(l.priorities[id])) }
	for id := int64(largeRows - largeCapacity); id < largeRows; id++ {
		total, leastInTable = total+mass(id), min(leastInTable, mass(id))
	}
	for _, id := range ids {
		leastInBatch = min(leastInBatch, mass(id))
	}
	unit := map[string]float64{"batch": leastInBatch, "table": leastInTable, "none": total / largeCapacity}[normalize]
	for i, id := range ids {
		probability, weight := float64(elem.View[float32](batch["_probability"])[i]), float64(elem.View[float32](batch["_weight"])[i])
		if wantP, wantW := mass(id)/total, math.Pow(mass(id)/unit, -0.4); !(math.Abs(probability/wantP-1) < 1e-6 && math.Abs(weight/wantW-1) < 1e-6) {
			t.Fatalf("by %s, draw %d has the probability %v and the weight %v, want %v and %v", normalize, i, probability, weight, wantP, wantW)
		}
	}
}

func TestASeedGivesTheSameBatchOnAnyNumberOfCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for name, draw := range map[string]func(*testing.T) []map[string][]byte{
		"uniform": func(t *testing.T) []map[string][]byte {
			l := newLargeTable(t, `"min_size": 1`, false)
			whole, distinct := l.sample("n=70001&seed=1"), l.sample("n=19999&seed=2&replace=false")
			l.Call("table/t/remove", nil, graphtest.Vector("_id", tensor.Int64, l.random.Perm(largeRows)[:999]))()
			return []map[string][]byte{whole, distinct, l.sample("n=50001&seed=3&newest=15000")}
		},
		"windows": func(t *testing.T) []map[string][]byte {
			batch := newLargeTable(t, `"episodes": {"terminated": "", "truncated": ""}, "sequence": {"length": 50}`, false).sample("n=2001&seed=1")
			for window := range slices.Chunk(elem.View[int64](batch["_id"]), 50) {
				for step, id := range window {
					if id != window[0]+3*int64(step) {
						t.Fatalf("a window has the rows %v, want every third", window)
					}
				}
			}
			return []map[string][]byte{batch}
		},
		"n-step": func(t *testing.T) []map[string][]byte {
			l := &largeTable{Rig: graphtest.On(t, host.New(0), graph.Limits{})}
			l.Make("table/t", definition(99, `"x": {"dtype": "int64"}, "next_x": {"dtype": "int64"}, "reward": {"dtype": "float32"}`, `"episodes": {"terminated": "", "truncated": ""}`))
			for id := range 99 {
				l.Do("table/t/append", fmt.Sprintf(`{"x": %d, "next_x": %[1]d, "reward": %[1]d, "_stream": %d}`, id, id%7))
			}
			return []map[string][]byte{l.sample("n=17001&seed=1&n_step=3"), l.sample("n=17001&seed=2&n_step=9")}
		},
		"prioritized": func(t *testing.T) (batches []map[string][]byte) {
			l := newLargeTable(t, `"sampler": {"kind": "prioritized", "alpha": 0.5, "epsilon": 0}`, true)
			var update []tensor.Tensor
			for seed, normalize := range []string{"batch", "table", "none", "table"} {
				batch := l.sample(fmt.Sprintf("n=17001&seed=%d&normalize=%s", seed, normalize), update...)
				l.expectWeights(t, batch, normalize)
				ids := elem.View[int64](batch["_id"]) // many of which repeat
				batches, update = append(batches, batch), []tensor.Tensor{graphtest.Vector("_id", tensor.Int64, ids), l.newPriorities(ids)}
			}
			return batches
		},
	} {
		t.Run(name, func(t *testing.T) {
			var want []map[string][]byte
			for _, cores := range []int{1, 2, 3, 8} {
				runtime.GOMAXPROCS(cores)
				got := draw(t)
				if cores == 1 {
					want = got
				}
				for i, batch := range got {
					if !bytes.Equal(batch["x"], batch["_id"]) {
						t.Errorf("%d cores, batch %d: the rows are not those of the ids", cores, i)
					}
					for name, data := range want[i] {
						if !bytes.Equal(batch[name], data) {
							t.Errorf("%d cores, batch %d: %s differs from that of one core", cores, i, name)
						}
					}
				}
			}
		})
	}
}
