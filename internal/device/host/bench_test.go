package host

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/tensor"
)

type workload struct {
	name             string
	capacity, stride int
	widths           []int
	batches          []int
}

var workloads = []workload{
	{"control", 1_000_000, 192, []int{68, 68, 24, 4, 1, 1}, []int{256, 4096}},
	{"humanoid", 100_000, 3136, []int{1504, 1504, 68, 4, 1, 1}, []int{256, 4096}},
	{"frames", 40_000, 7056, []int{7056}, []int{32, 256}},
	{"pixels", 20_000, 56512, []int{28224, 28224, 8, 4, 1, 1}, []int{32, 256}},
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rings returns one ring of packed rows, and a ring for each field with the same contents.
func (w workload) rings(b *testing.B) (packed device.Span, fields [][]byte) {
	dev := New(0)
	reserve := func(size int) device.Span {
		span := must(dev.Reserve(size))
		b.Cleanup(func() { dev.Free(span) })
		return span
	}
	packed = reserve(w.capacity * w.stride)
	must(rand.NewChaCha8([32]byte{}).Read(packed.Host))
	offset := 0
	for _, width := range w.widths {
		field := reserve(w.capacity * width).Host
		for slot := range w.capacity {
			copy(field[slot*width:][:width], packed.Host[slot*w.stride+offset:])
		}
		fields, offset = append(fields, field), offset+width
	}
	return packed, fields
}

func (w workload) columns(s device.Stream, ring device.Span, slots []int32) []device.Column {
	var columns []device.Column
	for _, width := range w.widths {
		batch := must(s.Alloc(len(slots) * width))
		columns = append(columns, device.Column{Ring: ring, Stride: w.stride, Width: width, Slots: slots, Batch: batch})
		ring = ring.Slice(width, ring.Size)
	}
	return columns
}

// BenchmarkMove sets the device against a loop of copy over a ring for each field, also on huge pages.
func BenchmarkMove(b *testing.B) {
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			packed, fields := w.rings(b)
			for _, rows := range w.batches {
				s, slots := must(New(0).Open()), make([]int32, rows)
				columns := w.columns(s, packed, slots)
				b.Run(fmt.Sprint("gather", rows), func(b *testing.B) { raceGather(b, s, columns, fields) })
				b.Run(fmt.Sprint("scatter", rows), func(b *testing.B) { raceScatter(b, s, columns, fields, rows) })
				b.Run(fmt.Sprint("scatter", rows, "x1"), func(b *testing.B) { raceScatter(b, s, columns, fields, 1) })
				s.Close()
			}
		})
	}
}

func raceGather(b *testing.B, s device.Stream, columns []device.Column, fields [][]byte) {
	slots, random := columns[0].Slots, rand.New(rand.NewPCG(1, 0))
	benchtest.Race(b, func() {
		for i := range slots {
			slots[i] = random.Int32N(int32(len(fields[0]) / columns[0].Width))
		}
	}, func() {
		for i, c := range columns {
			for row, slot := range slots {
				copy(c.Batch.Host[row*c.Width:][:c.Width], fields[i][int(slot)*c.Width:])
			}
		}
	}, func() { must(0, s.Gather(columns)) })

	for _, c := range columns {
		for row, slot := range slots {
			if !bytes.Equal(c.Batch.Host[row*c.Width:][:c.Width], c.Ring.Host[int(slot)*c.Stride:][:c.Width]) {
				b.Fatalf("row %d is not slot %d", row, slot)
			}
		}
	}
}

// raceScatter writes consecutive slots, as groups of the given number of rows.
func raceScatter(b *testing.B, s device.Stream, columns []device.Column, fields [][]byte, rows int) {
	slots, next := columns[0].Slots, 0
	var groups []device.Column
	for from := 0; from < len(slots); from += rows {
		for _, c := range columns {
			c.Slots, c.Batch = slots[from:from+rows], c.Batch.Slice(from*c.Width, (from+rows)*c.Width)
			groups = append(groups, c)
		}
	}
	benchtest.Race(b, func() {
		for i := range slots {
			slots[i], next = int32(next), (next+1)%(len(fields[0])/columns[0].Width)
		}
	}, func() {
		for i := range groups {
			c, field := &groups[i], fields[i%len(fields)]
			for row, slot := range c.Slots {
				copy(field[int(slot)*c.Width:][:c.Width], c.Batch.Host[row*c.Width:])
			}
		}
	}, func() { must(0, s.Scatter(groups)) })
}

// BenchmarkExtents gathers three columns by random extents, and then as many bytes in as many rows of one size.
func BenchmarkExtents(b *testing.B) {
	for _, c := range []struct{ n, least, most, width int }{{512, 256, 4096, 4}, {32, 256, 4096, 4}, {4096, 1, 31, 1}} {
		const ringSize = 128 << 20
		dev, random, rowSize := New(0), rand.New(rand.NewPCG(1, 0)), (c.least+c.most)/2*c.width
		s, extents, slots := must(dev.Open()), make([]device.Extent, c.n), make([]int32, c.n)
		var ragged, fixed []device.Column
		for range 3 {
			ring, batch := must(dev.Reserve(ringSize)), must(s.Alloc(c.n*rowSize))
			ragged = append(ragged, device.Column{Ring: ring, Stride: c.width, Width: c.width, Extents: extents, Batch: batch})
			fixed = append(fixed, device.Column{Ring: ring, Stride: rowSize, Width: rowSize, Slots: slots, Batch: batch})
		}
		for i := 0; i < c.n; i += 2 { // each pair has twice the mean
			count := c.least + random.IntN(c.most-c.least+1)
			extents[i].Count, extents[i+1].Count = int32(count), int32(c.least+c.most-count)
		}
		for i, columns := range [][]device.Column{ragged, fixed} {
			b.Run(fmt.Sprintf("%dx%d/%s", c.n, rowSize, []string{"extents", "rows"}[i]), func(b *testing.B) {
				b.SetBytes(int64(3 * c.n * rowSize))
				for b.Loop() {
					for i := range slots {
						extents[i].Slot, slots[i] = random.Int32N(int32(ringSize/c.width-c.most)), random.Int32N(int32(ringSize/rowSize))
					}
					must(0, s.Gather(columns))
				}
			})
		}
		s.Close()
		for _, column := range fixed {
			dev.Free(column.Ring)
		}
	}
}

func BenchmarkArithmetic(b *testing.B) {
	s := must(New(0).Open())
	defer s.Close()
	array := func(shape ...int) device.Array {
		size, _ := tensor.Spec{DType: tensor.Float32, Shape: shape}.Size()
		a := device.Array{DType: tensor.Float32, Shape: shape, Span: must(s.Alloc(size))}
		values := elements[float32](vectorOf(&a))
		for i := range values {
			values[i] = rand.Float32()
		}
		return a
	}
	add := func(out device.Array, in ...device.Array) func() error {
		return func() error { return s.Map(device.Add, out, in...) }
	}
	sum := func(out, in device.Array) func() error {
		return func() error { return s.Reduce(device.Add, out, in) }
	}
	multiply := func(out, a, b device.Array) func() error {
		return func() error { return s.MatMul(out, a, b, time.Now().Add(time.Hour)) }
	}
	for _, c := range []struct {
		name string
		call func() error
	}{
		{"add/scalars", add(array(), array(), array())},
		{"add/256x17", add(array(256, 17), array(256, 17), array(256, 17))},
		{"add/256x17+17", add(array(256, 17), array(256, 17), array(17))},
		{"sum/1", sum(array(1, 1), array(1, 1, 1))},
		{"sum/256x17/all", sum(array(1, 1), array(1, 256*17, 1))},
		{"sum/256x17/first", sum(array(1, 17), array(1, 256, 17))},
		{"sum/256x17/last", sum(array(256, 1), array(256, 17, 1))},
		{"matmul/256x17x1", multiply(array(256, 1), array(256, 17), array(17, 1))},
		{"matmul/256x256x256", multiply(array(256, 256), array(256, 256), array(256, 256))},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				must(0, c.call())
			}
		})
	}
}
