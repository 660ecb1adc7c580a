//go:build !race

// The race detector makes pools drop what they are given.

package host

import (
	"runtime"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

func TestSteadyStateAllocatesNothing(t *testing.T) {
	const rows, width = 64, 28224
	dev := New(0)
	ring := must(dev.Reserve(rows * width))
	defer dev.Free(ring)
	slots, columns, inputs := make([]int32, rows), make([]device.Column, 1), make([]device.Array, 2)
	extents := make([]device.Extent, rows)
	for i := range slots {
		slots[i], extents[i] = int32(i), device.Extent{Slot: int32(rows - 1 - i), Count: 1}
	}
	cube, row, deadline := []int{1, 40, 40}, []int{1, 40}, time.Now().Add(time.Hour)

	allocations := testing.AllocsPerRun(100, func() {
		s := must(dev.Open())
		for _, n := range []int{1, rows} {
			columns[0] = device.Column{Ring: ring, Stride: width, Width: width, Slots: slots[:n], Batch: must(s.Alloc(n * width))}
			must(0, s.Gather(columns))
			must(0, s.Scatter(columns))
			columns[0].Slots, columns[0].Extents = nil, extents[:n]
			must(0, s.Gather(columns))
			must(0, s.Scatter(columns))
		}
		for _, dtype := range []tensor.DType{tensor.Int32, tensor.Float16, tensor.Float32} {
			inputs[0] = device.Array{DType: dtype, Shape: cube, Span: ring}
			inputs[1] = device.Array{DType: dtype, Shape: row, Span: must(s.Alloc(160))}
			out := device.Array{DType: dtype, Shape: cube, Span: must(s.Alloc(6400))}
			must(0, s.Reduce(device.Add, inputs[1], inputs[0]))
			must(0, s.Map(device.Mul, out, inputs...))
			must(0, s.MatMul(out, inputs[0], inputs[0], deadline))
		}
		s.Close()
		runtime.Gosched() // lets the goroutines that came too late to help end, and be reused
	})
	if allocations != 0 {
		t.Errorf("a run makes %v allocations", allocations)
	}
}
