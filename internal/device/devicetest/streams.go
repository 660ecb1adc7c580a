package devicetest

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

func int32s(span device.Span, shape ...int) device.Array {
	return device.Array{DType: tensor.Int32, Shape: shape, Span: span}
}

func (r *rig) uploadInt32s(values ...int32) device.Span { return r.upload(elem.Bytes(values)) }

func distant() time.Time { return time.Now().Add(time.Hour) }

// workRunsInOrder chains every kind of call, with no wait until the end. Each round reads what the last wrote.
func workRunsInOrder(r *rig) {
	ring, want := r.reserve(16), []int32{0, 0, 0, 0}
	batch, sum, product, total := r.alloc(16), r.alloc(16), r.alloc(16), r.alloc(4)
	for round := range int32(100) {
		r.must(r.stream.Gather([]device.Column{{Ring: ring, Stride: 4, Width: 4, Slots: []int32{1, 2, 3, 0}, Batch: batch}}))
		r.must(r.stream.Reduce(device.Add, int32s(total, 1, 1), int32s(batch, 1, 4, 1)))
		r.must(r.stream.Map(device.Add, int32s(sum, 4), int32s(total, 1), int32s(r.uploadInt32s(round, 1, 2, 3), 4)))
		r.must(r.stream.MatMul(int32s(product, 2, 2), int32s(batch, 2, 2), int32s(r.uploadInt32s(1, 0, 0, 3), 2, 2), distant()))
		r.must(r.stream.Map(device.Sub, int32s(batch, 4), int32s(sum, 4), int32s(product, 4)))
		r.must(r.stream.Scatter([]device.Column{{Ring: ring, Stride: 4, Width: 4, Slots: []int32{3, 2, 1, 0}, Batch: batch}}))

		all := want[0] + want[1] + want[2] + want[3]
		want = []int32{all + 3 - 3*want[0], all + 2 - want[3], all + 1 - 3*want[2], all + round - want[1]}
	}
	r.same("the ring", r.read(ring), elem.Bytes(want))
}

// streamsShareOneOrder has two streams take turns at a ring, as runs do that hold its lock only while they queue.
func streamsShareOneOrder(r *rig) {
	ring, writer := r.reserve(4), newRig(r.T, r.dev, 2)
	var seen []device.Span
	for round := range int32(20) {
		writer.copy(ring, writer.uploadInt32s(round))
		seen = append(seen, r.alloc(4))
		r.copy(seen[round], ring)
	}
	for round, span := range seen {
		r.same("a read between two writes", r.read(span), elem.Bytes([]int32{int32(round)}))
	}

	// A ring may be freed while a read of it is still queued.
	doomed, err := r.dev.Reserve(4)
	r.must(err)
	r.copy(seen[1], doomed)
	r.dev.Free(doomed)
	r.same("a read before a free", r.read(seen[1]), make([]byte, 4))
}

func argumentsAreNotKept(r *rig) {
	source := r.uploadInt32s(1, 2, 3, 4)
	gathered, scattered, doubled, product, total := r.alloc(16), r.alloc(16), r.alloc(16), r.alloc(16), r.alloc(8)
	slots, square, cube := []int32{3, 2, 1, 0}, []int{2, 2}, []int{2, 2, 1}
	columns := []device.Column{{Ring: source, Stride: 4, Width: 4, Slots: slots, Batch: gathered}}
	r.must(r.stream.Gather(columns))

	copy(slots, []int32{1, 0, 3, 2})
	columns[0].Ring, columns[0].Batch = scattered, gathered
	r.must(r.stream.Scatter(columns))
	clear(slots)
	clear(columns)

	inputs := []device.Array{int32s(scattered, square...), int32s(scattered, square...)}
	r.must(r.stream.Map(device.Add, int32s(doubled, square...), inputs...))
	r.must(r.stream.MatMul(int32s(product, square...), int32s(doubled, square...), int32s(source, square...), distant()))
	r.must(r.stream.Reduce(device.Add, int32s(total, 2, 1), int32s(product, cube...)))
	clear(inputs)
	clear(square)
	clear(cube)

	// [[6, 8], [2, 4]] times [[1, 2], [3, 4]] is [[30, 44], [14, 20]].
	r.same("the sums of the rows", r.read(total), elem.Bytes([]int32{74, 34}))
}

func emptyWorkIsValid(r *rig) {
	data := r.noise(16)
	span := r.upload(data)
	for _, none := range []device.Span{{}, r.reserve(0), r.alloc(0), r.upload(nil), span.Slice(16, 16)} {
		for _, columns := range [][]device.Column{
			nil,
			{{Ring: span, Stride: 4, Width: 4, Batch: none}},
			{{Ring: span, Stride: 4, Slots: []int32{0, 1, -1}, Batch: none}},
			{{Ring: none, Slots: []int32{5}, Batch: none}, {Ring: none, Stride: 4, Width: 4, Batch: none}},
		} {
			r.must(r.stream.Gather(columns))
			r.must(r.stream.Scatter(columns))
		}
		r.must(r.stream.Map(device.Add, int32s(none, 0, 4), int32s(none, 0, 1), int32s(span, 4)))
		r.must(r.stream.Reduce(device.Max, int32s(none, 0, 2), int32s(none, 0, 3, 2)))
		r.must(r.stream.Reduce(device.Add, int32s(none, 2, 0), int32s(none, 2, 3, 0)))
		r.must(r.stream.MatMul(int32s(none, 0, 2), int32s(none, 0, 2), int32s(span, 2, 2), distant()))
		r.must(r.stream.MatMul(int32s(none, 0, 2, 2), int32s(none, 0, 2, 2), int32s(span, 1, 2, 2), distant()))
		r.same("an empty download", r.read(none), nil)

		// With no slot to read, a ring need hold nothing.
		zeros := r.upload(data)
		r.must(r.stream.Gather([]device.Column{{Ring: none, Stride: 8, Width: 8, Slots: []int32{-1, -1}, Batch: zeros}}))
		r.same("a gather of no slot", r.read(zeros), make([]byte, 16))
	}
	r.same("memory beside empty work", r.read(span), data)
}

// streamsRunConcurrently has goroutines reserve, free, open and close at once, and write parts of one span.
func streamsRunConcurrently(r *rig) {
	const workers, size = 6, 1001
	shared := r.reserve(workers * size)
	var group sync.WaitGroup
	for worker := range workers {
		group.Go(func() {
			r.Run(fmt.Sprint(worker), func(t *testing.T) {
				r, mine := newRig(t, r.dev, uint64(worker)), shared.Slice(worker*size, (worker+1)*size)
				for range 20 {
					data := r.noise(size)
					own, err := r.dev.Reserve(size)
					r.must(err)
					r.copy(own, r.upload(data))
					r.copy(mine, own)
					r.reopen()
					r.dev.Free(own)
					r.same("a worker's part", r.read(mine), data)
				}
			})
		})
	}
	group.Wait()
}
