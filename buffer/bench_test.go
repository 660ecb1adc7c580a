package buffer_test

import (
	"bytes"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

type workload struct {
	name        string
	capacity    int
	obs, action tensor.Spec
	batches     []int
}

var (
	control = workload{"control", 1_000_000, spec(tensor.Float32, 17), spec(tensor.Float32, 6), []int{256}}
	pixels  = workload{"pixels", 20_000, spec(tensor.Uint8, 4, 84, 84), spec(tensor.Int64), []int{32, 256}}
)

const withPriorities = `"sampler": {"kind": "prioritized"}`

func spec(dtype tensor.DType, shape ...int) tensor.Spec {
	return tensor.Spec{DType: dtype, Shape: shape}
}

// rows returns random rows, with their fields in the order of their names and no episode's end.
func (w workload) rows(n int, random *rand.ChaCha8) (fields []tensor.Tensor) {
	for i, s := range []tensor.Spec{w.action, w.obs, w.obs, spec(tensor.Float32), spec(tensor.Bool), spec(tensor.Bool)} {
		size, _ := s.Size()
		name := []string{"action", "next_obs", "obs", "reward", "terminated", "truncated"}[i]
		fields = append(fields, tensor.Tensor{Name: name, DType: s.DType, Shape: slices.Concat([]int{n}, s.Shape), Data: elem.Make(n * size)})
		if s.DType != tensor.Bool {
			_, _ = random.Read(fields[i].Data)
		}
	}
	return fields
}

// subject is a table in host memory, driven through the executor as the routes drive it.
type subject struct {
	*graphtest.Rig
	workload
	random *rand.ChaCha8
}

func (w workload) subject(tb testing.TB, options ...string) *subject {
	s := &subject{graphtest.On(tb, host.New(0), graph.Limits{}), w, rand.NewChaCha8([32]byte{})}
	var fields []string
	for _, f := range w.rows(1, s.random) {
		fields = append(fields, fmt.Sprintf("%q: %s", f.Name, schema.Encode(spec(f.DType, f.Shape[1:]...))))
	}
	s.Make("table/t", definition(w.capacity, strings.Join(fields, ","), options...))
	return s
}

// fill fills the table, and returns a naive buffer with the same rows, also on huge pages.
func (s *subject) fill(b *testing.B, prioritized bool) *naiveBuffer {
	naive := &naiveBuffer{capacity: s.capacity, leaves: 1 << bits.Len(uint(s.capacity-1)), random: rand.New(rand.NewPCG(1, 2))}
	memory := host.New(0)
	reserve := func(size int) []byte {
		span, err := memory.Reserve(size)
		s.Check(err)
		b.Cleanup(func() { memory.Free(span) })
		return span.Host
	}
	for _, f := range s.rows(1, s.random) {
		naive.widths, naive.rings = append(naive.widths, len(f.Data)), append(naive.rings, reserve(s.capacity*len(f.Data)))
	}
	naive.tree = elem.View[float64](reserve(16 * naive.leaves))
	for from := 0; from < s.capacity; from += 500 {
		rows := s.rows(500, s.random)
		naive.append(rows)
		if prioritized {
			priorities := make([]float32, 500)
			for i := range priorities {
				priorities[i] = naive.random.Float32()
				naive.setPriority(from+i, priorities[i])
			}
			rows = append(rows, graphtest.Vector("_priority", tensor.Float32, priorities))
		}
		s.Call("table/t/append", nil, rows...)()
	}
	return naive
}

// expectSameRows sizes the naive buffer's batch, and checks a sample against it.
func (s *subject) expectSameRows(b *testing.B, naive *naiveBuffer, n int) {
	naive.slots, naive.weights, naive.batch = make([]int, n), make([]float32, n), nil
	for _, width := range naive.widths {
		naive.batch = append(naive.batch, make([]byte, n*width))
	}
	s.Call(fmt.Sprint("table/t/sample?n=", n), func(out []tensor.Tensor) {
		copy(naive.slots, elem.View[int](out[0].Data))
		naive.gather()
		for f, field := range out[3:] {
			if !bytes.Equal(field.Data, naive.batch[f]) {
				b.Fatalf("%s differs from the naive buffer's", field.Name)
			}
		}
	})()
}

func nothing() {}

func BenchmarkUniform(b *testing.B) {
	for _, w := range []workload{control, pixels} {
		b.Run(w.name, func(b *testing.B) {
			s := w.subject(b)
			naive := s.fill(b, false)
			for _, n := range w.batches {
				s.expectSameRows(b, naive, n)
				b.Run(fmt.Sprint("sample", n), func(b *testing.B) {
					benchtest.Race(b, nothing, naive.sampleUniform, s.Call(fmt.Sprint("table/t/sample?n=", n), nil))
				})
			}
			rows := s.rows(256, s.random)
			b.Run("update256", func(b *testing.B) {
				benchtest.Race(b, func() {
					for i := range naive.slots {
						naive.slots[i] = naive.random.IntN(s.capacity)
					}
				}, func() { naive.exchange(2, rows[2].Data) }, s.Call("table/t/update", nil, graphtest.Vector("_id", tensor.Int64, naive.slots), rows[2]))
			})
			b.Run("append256", func(b *testing.B) {
				benchtest.Race(b, nothing, func() { naive.append(rows) }, s.Call("table/t/append", nil, rows...))
			})
		})
	}
}

// BenchmarkPrioritized samples, then updates those rows' priorities.
func BenchmarkPrioritized(b *testing.B) {
	for _, w := range []workload{control, pixels} {
		b.Run(w.name, func(b *testing.B) {
			s, n := w.subject(b, withPriorities), w.batches[0]
			naive := s.fill(b, true)
			s.expectSameRows(b, naive, n)
			ids, priorities := make([]int64, n), make([]float32, n)
			sample := s.Call(fmt.Sprint("table/t/sample?n=", n), func(out []tensor.Tensor) { copy(elem.Bytes(ids), out[0].Data) })
			update := s.Call("table/t/update", nil, graphtest.Vector("_id", tensor.Int64, ids), graphtest.Vector("_priority", tensor.Float32, priorities))
			b.Run(fmt.Sprint("sample+update", n), func(b *testing.B) {
				benchtest.Race(b, func() {
					for i := range priorities {
						priorities[i] = naive.random.Float32()
					}
				}, func() {
					naive.samplePrioritized()
					for i, slot := range naive.slots {
						naive.setPriority(slot, priorities[i])
					}
				}, func() { sample(); update() })
			})
		})
	}
}

// BenchmarkSequenceGrowth draws 16 windows of 64 from ten million rows, against a baseline of one million.
// Episodes last 1,000 steps, and come from 16 streams in turns of 250 rows.
func BenchmarkSequenceGrowth(b *testing.B) {
	var samples []func()
	for _, capacity := range []int{1_000_000, 10_000_000} {
		w := control
		w.capacity = capacity
		s, streams := w.subject(b, `"episodes": {}, "sequence": {"length": 64}`), make([]int64, 250)
		rows := append(s.rows(250, s.random), graphtest.Vector("_stream", tensor.Int64, streams))
		appendRows := s.Call("table/t/append", nil, rows...)
		for turn := range capacity / 250 {
			for i := range streams {
				streams[i] = int64(turn % 16)
			}
			elem.View[bool](rows[5].Data)[249] = turn/16%4 == 3
			appendRows()
		}
		samples = append(samples, s.Call("table/t/sample?n=16", nil))
	}
	benchtest.Race(b, nothing, samples[0], samples[1])
}

// BenchmarkRemovedRows draws 256 rows with 90% of the table removed, against a baseline with none removed.
func BenchmarkRemovedRows(b *testing.B) {
	var samples []func()
	for _, removed := range []int{0, control.capacity / 10 * 9} {
		s := control.subject(b)
		s.fill(b, false)
		ids := rand.New(s.random).Perm(s.capacity)[:removed]
		s.Call("table/t/remove", nil, graphtest.Vector("_id", tensor.Int64, ids))()
		samples = append(samples, s.Call("table/t/sample?n=256", nil))
	}
	benchtest.Race(b, nothing, samples[0], samples[1])
}
