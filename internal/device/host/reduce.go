package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

func (s *stream) Reduce(op device.Op, out, in device.Array) error {
	results, values := vectorOf(&out), vectorOf(&in)
	r := reduction{op: op, outer: in.Shape[0], length: in.Shape[1], inner: in.Shape[2], tiles: &s.tiles}
	if results.n == 0 {
		return nil
	}
	switch device.Accumulator(in.DType) {
	case tensor.Float64:
		reduce[float64](&r, results, values)
	case tensor.Uint64:
		reduce[uint64](&r, results, values)
	default:
		reduce[int64](&r, results, values)
	}
	return nil
}

// reduction folds an input of shape [outer, length, inner] along its middle axis.
type reduction struct {
	op                   device.Op
	outer, length, inner int
	tiles                *[4]tile
}

// reduce works in the accumulator's type T. It cuts the inner axis into strips whose totals fit a tile.
func reduce[T number](r *reduction, out, in vector) {
	for outer := range r.outer {
		for column := 0; column < r.inner; column += tileSize {
			totals := r.tiles[0].vector(device.Accumulator(in.dtype), min(tileSize, r.inner-column))
			foldStrip[T](r, totals, in, outer*r.length*r.inner+column)
			cast(out.slice(outer*r.inner+column, totals.n), totals)
		}
	}
}

// foldStrip computes the totals of one strip, which starts at element nth of in.
func foldStrip[T number](r *reduction, totals, in vector, nth int) {
	z := elements[T](totals)
	if r.op == device.Min || r.op == device.Max {
		cast(totals, in.slice(nth, totals.n))
	} else {
		clear(z)
	}
	rows := 1
	if totals.n == r.inner {
		rows = int(tileSize / uint32(totals.n)) // the strip has whole rows, which are contiguous, so widen several at once
	}
	for row := 0; row < r.length; row += rows {
		block := in.slice(nth+row*r.inner, min(rows, r.length-row)*totals.n)
		fold(r.op, z, elements[T](r.tiles[1].widen(totals.dtype, block)))
	}
	if r.op == device.Mean {
		for i := range z {
			z[i] /= T(r.length)
		}
	}
}

// fold combines values, which are rows of len(totals) elements, into totals.
func fold[T number](op device.Op, totals, values []T) {
	for column, total := range totals {
		switch op {
		case device.Min:
			for i := column; i < len(values); i += len(totals) {
				total = least(total, values[i])
			}
		case device.Max:
			for i := column; i < len(values); i += len(totals) {
				total = greatest(total, values[i])
			}
		default:
			for i := column; i < len(values); i += len(totals) {
				total += values[i]
			}
		}
		totals[column] = total
	}
}
