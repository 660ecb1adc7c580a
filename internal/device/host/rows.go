package host

import (
	"unsafe"

	"github.com/replayring/replayring/internal/device"
)

const (
	inlineWidth = 256  // up to here, inline moves beat a call to the runtime's copy
	coldWidth   = 4096 // from here, it pays to prefetch ahead within a row
)

// copyRows copies part of a column: its rows from first on, which have the given slots. It skips slots of -1.
func copyRows(c *device.Column, first int, slots []int32, scatter, cold bool) {
	ring, batch := start(c.Ring.Host), unsafe.Add(start(c.Batch.Host), first*c.Width)
	switch width := c.Width; {
	case width > inlineWidth:
		copyWide(ring, batch, c.Stride, width, slots, scatter, cold && width >= coldWidth)
	case width > 32:
		copyMedium(ring, batch, c.Stride, width, slots, scatter)
	case width >= 16:
		copyEnds[[16]byte](ring, batch, c.Stride, width, slots, scatter)
	case width >= 8:
		copyEnds[[8]byte](ring, batch, c.Stride, width, slots, scatter)
	case width >= 4:
		copyEnds[[4]byte](ring, batch, c.Stride, width, slots, scatter)
	case width >= 2:
		copyEnds[[2]byte](ring, batch, c.Stride, width, slots, scatter)
	default:
		copyEnds[byte](ring, batch, c.Stride, width, slots, scatter)
	}
}

// copyEnds copies rows that are one to two Ts wide. Two fixed-size moves, of the first T and the last, cover
// any such width with no loop. They may overlap.
func copyEnds[T any](ring, batch unsafe.Pointer, stride, width int, slots []int32, scatter bool) {
	last := width - int(unsafe.Sizeof(*new(T)))
	for row, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := orient(unsafe.Add(ring, int(slot)*stride), unsafe.Add(batch, row*width), scatter)
		*(*T)(dst) = *(*T)(src)
		*(*T)(unsafe.Add(dst, last)) = *(*T)(unsafe.Add(src, last))
	}
}

func copyMedium(ring, batch unsafe.Pointer, stride, width int, slots []int32, scatter bool) {
	for row, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := orient(unsafe.Add(ring, int(slot)*stride), unsafe.Add(batch, row*width), scatter)
		for at := 0; at < width-32; at += 32 {
			copy32(dst, src, at)
		}
		copy32(dst, src, width-32)
	}
}

// copy32 is written as two halves because the compiler inlines no larger copy that might overlap.
func copy32(dst, src unsafe.Pointer, at int) {
	d, s := (*[2][16]byte)(unsafe.Add(dst, at)), (*[2][16]byte)(unsafe.Add(src, at))
	d[0] = s[0]
	d[1] = s[1]
}

func copyWide(ring, batch unsafe.Pointer, stride, width int, slots []int32, scatter, cold bool) {
	for row, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := orient(unsafe.Add(ring, int(slot)*stride), unsafe.Add(batch, row*width), scatter)
		to, from := unsafe.Slice((*byte)(dst), width), unsafe.Slice((*byte)(src), width)
		if cold {
			copyCold(to, from)
		} else {
			copy(to, from)
		}
	}
}

func orient(inRing, inBatch unsafe.Pointer, scatter bool) (dst, src unsafe.Pointer) {
	if scatter {
		return inRing, inBatch
	}
	return inBatch, inRing
}
