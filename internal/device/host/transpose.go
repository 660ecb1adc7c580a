package host

import (
	"unsafe"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

// transposition is a series of matrices, each of rows × columns units of some bytes, to be copied with those axes swapped.
// In a stack of frames one of the two is the frames, which are few, and the other is their pixels.
type transposition struct {
	out, in             []byte
	rows, columns, unit int
}

var transposeAll = parallel.NewLoop((*transposition).matrices)

func (s *stream) Transpose(out device.Span, in device.Array) error {
	if size := in.Len() * in.DType.Size(); size > 0 {
		t := transposition{out.Host[:size], in.Host[:size], in.Shape[1], in.Shape[2], in.Shape[3] * in.DType.Size()}
		transposeAll.Run(t, in.Shape[0], 1+shareBytes/(size/in.Shape[0]))
	}
	return nil
}

func (t *transposition) matrices(from, to int) {
	size := t.rows * t.columns * t.unit
	for at := from * size; at < to*size; at += size {
		if out, in := t.out[at:][:size], t.in[at:][:size]; t.rows <= t.columns {
			t.join(out, in)
		} else {
			t.split(out, in)
		}
	}
}

// join interleaves a few long rows.
func (t *transposition) join(out, in []byte) {
	done := joinVectors(out, in, t.rows, t.unit)
	for row := 0; row < t.rows && done < t.columns; row++ {
		copyStrided(out[(done*t.rows+row)*t.unit:], in[(row*t.columns+done)*t.unit:], t.rows*t.unit, t.unit, t.unit, t.columns-done)
	}
}

// split is the reverse of join: it makes a long row of each of a few columns.
func (t *transposition) split(out, in []byte) {
	done := splitVectors(out, in, t.columns, t.unit)
	for column := 0; column < t.columns && done < t.rows; column++ {
		copyStrided(out[(column*t.rows+done)*t.unit:], in[(done*t.columns+column)*t.unit:], t.unit, t.columns*t.unit, t.unit, t.rows-done)
	}
}

// copyStrided copies n units, which must be there, with some bytes from the start of each to the next.
func copyStrided(dst, src []byte, dstStride, srcStride, unit, n int) {
	switch unit {
	case 1:
		copyStridedAs[[1]byte](dst, src, dstStride, srcStride, n)
	case 2:
		copyStridedAs[[2]byte](dst, src, dstStride, srcStride, n)
	case 3:
		copyStridedAs[[3]byte](dst, src, dstStride, srcStride, n)
	case 4:
		copyStridedAs[[4]byte](dst, src, dstStride, srcStride, n)
	case 8:
		copyStridedAs[[8]byte](dst, src, dstStride, srcStride, n)
	case 12:
		copyStridedAs[[12]byte](dst, src, dstStride, srcStride, n)
	default:
		for i := range n {
			copy(dst[i*dstStride:][:unit], src[i*srcStride:])
		}
	}
}

func copyStridedAs[Unit any](dst, src []byte, dstStride, srcStride, n int) {
	to, from := start(dst), start(src)
	for i := range n {
		*(*Unit)(unsafe.Add(to, i*dstStride)) = *(*Unit)(unsafe.Add(from, i*srcStride))
	}
}
