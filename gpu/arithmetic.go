//go:build cuda

package gpu

import (
	"math"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const (
	// A reduction takes two passes if it is this long and has too few outputs to keep the threads busy.
	longReduction = 256
	reduceThreads = 1 << 16

	// A matrix product is split into launches of at most this many multiply-adds, for each multiprocessor and for each thread.
	termsPerMultiprocessor = 1 << 20
	termsPerThread         = 1 << 12
)

func (s *stream) checkArrays(out device.Array, in ...device.Array) error {
	for _, a := range in {
		if err := s.check(a.Span, a.Len()*a.DType.Size()); err != nil {
			return err
		}
	}
	return s.check(out.Span, out.Len()*out.DType.Size())
}

func (s *stream) Map(op device.Op, out device.Array, in ...device.Array) error {
	count := out.Len()
	if err := s.checkArrays(out, in...); err != nil || count == 0 {
		return err
	}
	s.addBroadcastAxes(out.Shape, 0, in...)
	w, err := s.sendAxes()
	if err != nil {
		return err
	}
	var inputs [3]uint64
	for i, input := range in {
		inputs[i] = input.Address
	}
	return s.launch(s.card.kernels.elementwise, count,
		uint64(op), uint64(in[0].DType), uint64(out.DType), uint64(count), out.Address, inputs[0], inputs[1], inputs[2],
		s.descriptors.address, w.innerAxes, w.outer[0], w.outer[1], w.outer[2])
}

// pass is one launch of a reduction, from [outer, length, inner] to [outer, parts, inner].
type pass struct {
	op                   device.Op
	inDType, outDType    tensor.DType
	in, out              uint64
	outer, length, inner int
	parts, partLength    int // each part folds this many consecutive elements
	divisor              int // for Mean: the length of the original axis
}

// Reduce gives each output element one thread. With few outputs that would leave most of the GPU idle, so a long axis is
// cut into about √length parts: one launch folds the parts into s.partials, and a second folds those.
func (s *stream) Reduce(op device.Op, out, in device.Array) error {
	outer, length, inner := in.Shape[0], in.Shape[1], in.Shape[2]
	if err := s.checkArrays(out, in); err != nil || outer*inner == 0 {
		return err
	}
	last := pass{
		op: op, inDType: in.DType, outDType: out.DType, in: in.Address, out: out.Address,
		outer: outer, length: length, inner: inner, parts: 1, partLength: length, divisor: length,
	}
	parts := min(int(math.Sqrt(float64(length))), reduceThreads/(outer*inner))
	if length < longReduction || parts < 2 {
		return s.fold(last)
	}
	if err := s.scratch.grow(&s.partials, 8*outer*parts*inner); err != nil {
		return err
	}
	first := last
	first.out, first.outDType = s.partials.address, device.Accumulator(in.DType)
	first.partLength = divideUp(length, parts)
	first.parts = divideUp(length, first.partLength)
	if op == device.Mean {
		first.op = device.Add
	}
	if err := s.fold(first); err != nil {
		return err
	}
	last.in, last.inDType, last.length, last.partLength = first.out, first.outDType, first.parts, first.parts
	return s.fold(last)
}

func (s *stream) fold(p pass) error {
	count := p.outer * p.parts * p.inner
	return s.launch(s.card.kernels.reduce, count,
		uint64(p.op), uint64(p.inDType), uint64(p.outDType), uint64(count), p.out, p.in,
		uint64(p.length), uint64(p.inner), uint64(p.parts), uint64(p.partLength), uint64(p.divisor))
}

func (s *stream) Discount(out, in device.Array, ends []int, gamma float64) error {
	count := out.Len()
	if err := s.checkArrays(out, in); err != nil || count == 0 {
		return err
	}
	if len(ends) != out.Shape[0] || slices.Min(ends) < 0 || slices.Max(ends) > in.Shape[0] {
		return fault.Internal.Errorf("%s was given %d ends for %d sums, or one outside %d rows", s.card.name, len(ends), out.Shape[0], in.Shape[0])
	}
	if err := s.setDescriptors(elem.Bytes(ends)); err != nil {
		return err
	}
	return s.launch(s.card.kernels.discount, count,
		uint64(in.DType), uint64(count), uint64(out.Shape[1]), out.Address, in.Address, s.descriptors.address, math.Float64bits(gamma))
}

// MatMul works in short launches and waits between them, so that it can keep a deadline: nothing can stop a kernel
// that has started. A launch adds a range of terms to a range of outputs, and leaves unfinished sums in s.partials.
func (s *stream) MatMul(out, a, b device.Array, deadline time.Time) error {
	count := out.Len()
	if err := s.checkArrays(out, a, b); err != nil || count == 0 {
		return err
	}
	rank := len(out.Shape)
	m, k, n := a.Shape[rank-2], a.Shape[rank-1], b.Shape[rank-1]
	terms := min(max(k, 1), termsPerThread)
	outputs := min(count, s.card.kernels.multiprocessors*termsPerMultiprocessor/terms)
	if k > terms {
		if err := s.scratch.grow(&s.partials, 8*outputs); err != nil {
			return err
		}
	}
	s.addAxis(n, [3]uint64{0, 1})
	s.addAxis(m, [3]uint64{uint64(k), 0})
	s.addBroadcastAxes(out.Shape, 2, a, b)
	w, err := s.sendAxes()
	if err != nil {
		return err
	}
	rounds := divideUp(max(k, 1), terms)
	return s.stepUntil(deadline, divideUp(count, outputs)*rounds, func(step int) error {
		first, from := step/rounds*outputs, step%rounds*terms
		part := min(outputs, count-first)
		return s.launch(s.card.kernels.matmul, part,
			uint64(out.DType), uint64(first), uint64(part), uint64(from), uint64(min(from+terms, k)), uint64(k), uint64(n),
			out.Address, a.Address, b.Address, s.partials.address, s.descriptors.address, w.innerAxes, w.outer[0], w.outer[1])
	})
}

// stepUntil queues the steps one at a time. Before each, it waits for the previous one and checks the deadline.
func (s *stream) stepUntil(deadline time.Time, steps int, queue func(step int) error) error {
	for step := range steps {
		if step > 0 {
			if err := s.Wait(); err != nil {
				return err
			}
		}
		if !deadline.IsZero() && time.Now().After(deadline) {
			return device.ErrDeadline
		}
		if err := queue(step); err != nil {
			if step == 0 {
				return err
			}
			s.card.fail("part of the way through a kernel's output", err) // a failed call must have queued nothing, unless the device has a fault
			return s.card.Err()
		}
	}
	return nil
}
