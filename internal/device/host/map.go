package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// operands are an op's inputs. Those that it does not take are empty.
type operands [3]vector

func (s *stream) Map(op device.Op, out device.Array, in ...device.Array) error {
	result := vectorOf(&out)
	if result.n == 0 {
		return nil
	}
	var inputs operands
	for i := range in {
		if inputs[i] = vectorOf(&in[i]); inputs[i].n == 0 {
			panic("host: an empty input does not broadcast")
		}
	}
	s.broadcast(op, out.Shape, in, result, &inputs)
	return nil
}

// broadcast loops over the leading axes of shape, until each input is as long as out or is one element.
// The kernels handle those two cases themselves.
func (s *stream) broadcast(op device.Op, shape []int, arrays []device.Array, out vector, in *operands) {
	if in.flat(out.n) {
		s.apply(op, out, in)
		return
	}
	length := shape[0]
	var lengths [len(in)]int // of each input's part for one index; 0 if the input is repeated whole
	for i := range arrays {
		if own := lengthAt(arrays[i].Shape, len(shape)); own > 1 {
			if own != length {
				panic("host: an input does not broadcast")
			}
			lengths[i] = in[i].n / length
		}
	}
	parts, n := *in, out.n/length
	for index := range length {
		for i := range arrays {
			if lengths[i] > 0 {
				parts[i] = in[i].slice(index*lengths[i], lengths[i])
			}
		}
		s.broadcast(op, shape[1:], arrays, out.slice(index*n, n), &parts)
	}
}

// flat reports whether each input has n elements, or at most one.
func (in *operands) flat(n int) bool {
	for i := range in {
		if in[i].n > 1 && in[i].n != n {
			return false
		}
	}
	return true
}

// lengthAt returns the length of the axis that is nth from the end, or 1 if there is none.
func lengthAt(shape []int, nth int) int {
	if nth > len(shape) {
		return 1
	}
	return shape[len(shape)-nth]
}

// apply runs op on flat operands.
func (s *stream) apply(op device.Op, out vector, in *operands) {
	switch {
	case op == device.Where:
		where(out, in)
	case op == device.Cast:
		cast(out, in[0])
	case in[0].isHalf():
		s.applyToHalves(op, out, in)
	default:
		compute(op, out, in)
	}
}

// applyToHalves runs op on 16-bit floats. It widens a tile of each input to float32, computes, and rounds the results once.
func (s *stream) applyToHalves(op device.Op, out vector, in *operands) {
	for from := 0; from < out.n; from += tileSize {
		n := min(tileSize, out.n-from)
		var wide operands
		for i, v := range in {
			if v.n > 1 {
				v = v.slice(from, n)
			}
			if v.n > 0 {
				wide[i] = s.tiles[i].widen(tensor.Float32, v)
			}
		}
		if out.dtype == tensor.Bool {
			compute(op, out.slice(from, n), &wide)
			continue
		}
		results := s.tiles[len(in)].vector(tensor.Float32, n)
		compute(op, results, &wide)
		cast(out.slice(from, n), results)
	}
}
