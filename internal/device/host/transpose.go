package host

import (
	"unsafe"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

// transposition is a series of matrices to be copied with their axes swapped. It calls the shorter axis frames and
// the longer one pixels, as in a stack of frames, but suits any shape.
type transposition struct {
	out, in             []byte
	frames, pixels      int
	unit                int  // bytes of one pixel of one frame
	joins               bool // whether the frames are apart in the input, and interleaved in the output
	outStride, inStride int  // bytes from one pixel of a frame to the next

	blocks   int // of each matrix, that shuffles do
	shuffles [mostShuffles]shuffle
}

var transposeAll = parallel.NewLoop((*transposition).matrices)

func (s *stream) Transpose(out device.Span, in device.Array) error {
	size := in.Len() * in.DType.Size()
	if size == 0 {
		return nil
	}
	a, b, unit := in.Shape[1], in.Shape[2], in.Shape[3]*in.DType.Size()
	t := transposition{out: out.Host[:size], in: in.Host[:size], frames: min(a, b), pixels: max(a, b), unit: unit, joins: a <= b}
	if t.outStride, t.inStride = unit, t.frames*unit; t.joins {
		t.outStride, t.inStride = t.inStride, t.outStride
	}
	if blocks := t.pixels/vectorBytes - 1; blocks > 0 && t.planShuffles() {
		t.blocks = blocks
	}
	transposeAll.Run(t, in.Shape[0], 1+shareBytes/(a*b*unit))
	return nil
}

func (t *transposition) matrices(from, to int) {
	size, done := t.frames*t.pixels*t.unit, t.blocks*vectorBytes
	outFrame, inFrame := t.pixels*t.unit, t.unit // bytes from one frame of a pixel to the next
	if t.joins {
		outFrame, inFrame = inFrame, outFrame
	}
	for at := from * size; at < to*size; at += size {
		out, in := t.out[at:][:size], t.in[at:][:size]
		t.shuffle(out, in, t.blocks)
		for frame := range t.frames {
			copyStrided(out[frame*outFrame+done*t.outStride:], in[frame*inFrame+done*t.inStride:], t.outStride, t.inStride, t.unit, t.pixels-done)
		}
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
