package host

import "unsafe"

const (
	// Narrow fields are copied in blocks of rows, a field at a time. A block is long enough to hide the latency of
	// memory for the next, and two fit the first-level cache.
	blockRows  = 16
	blockBytes = 8 << 10

	touchedBytes = 512 // of a longer field, these are enough to start the processor's own prefetcher
	inlineBytes  = 256 // up to here, inline moves beat a call to the runtime's copy
)

func copyBytes(dst, src []byte) { copy(dst, src) }

// copyNarrow copies the narrow fields of the rows from first on, which have the given slots. It skips slots of -1.
func (g *group) copyNarrow(first int, slots []int32) {
	rows := blockRows
	if g.narrowWidth > blockBytes/blockRows {
		rows = max(1, blockBytes/g.narrowWidth)
	}
	for from := 0; from < len(slots); from += rows {
		block := slots[from:min(len(slots), from+rows)]
		next := slots[min(from+rows, len(slots)-len(block)):]
		copyBlock(g.narrow, first+from, block, next[:len(block)], g.scatter)
	}
}

// copyBlockPortably copies some fields of a block of rows.
func copyBlockPortably(fields []field, first int, slots []int32, scatter bool) {
	if len(slots) > 2 {
		touch(fields, slots)
	}
	for i := range fields {
		f := &fields[i]
		switch ring, batch := f.ring, unsafe.Add(f.batch, first*f.width); {
		case f.width > inlineBytes:
			copyLong(ring, batch, f.stride, f.width, slots, scatter)
		case f.width > 32:
			copyMedium(ring, batch, f.stride, f.width, slots, scatter)
		case f.width >= 16:
			copyEnds[[16]byte](ring, batch, f.stride, f.width, slots, scatter)
		case f.width >= 8:
			copyEnds[[8]byte](ring, batch, f.stride, f.width, slots, scatter)
		case f.width >= 4:
			copyEnds[[4]byte](ring, batch, f.stride, f.width, slots, scatter)
		case f.width >= 2:
			copyEnds[[2]byte](ring, batch, f.stride, f.width, slots, scatter)
		default:
			copyEnds[byte](ring, batch, f.stride, f.width, slots, scatter)
		}
	}
}

// touch reads a byte in each cache line of some fields in the ring. No read depends on another, so their misses
// overlap. It returns their sum, and is not inlined, so that the compiler keeps them.
//
//go:noinline
func touch(fields []field, slots []int32) (sum byte) { //nolint:unparam // see above
	for len(fields) > 0 {
		f := fields[0] // with those that follow it in the row
		for fields = fields[1:]; len(fields) > 0 && fields[0].stride == f.stride && uintptr(fields[0].ring) == uintptr(f.ring)+uintptr(f.width); fields = fields[1:] {
			f.width += fields[0].width
		}
		for _, slot := range slots {
			if slot < 0 {
				continue
			}
			bytes := unsafe.Slice((*byte)(unsafe.Add(f.ring, int(slot)*f.stride)), min(f.width, touchedBytes))
			for at := 0; at < len(bytes); at += cacheLine {
				sum += bytes[at]
			}
			sum += bytes[len(bytes)-1]
		}
	}
	return sum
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

func copyLong(ring, batch unsafe.Pointer, stride, width int, slots []int32, scatter bool) {
	for row, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := orient(unsafe.Add(ring, int(slot)*stride), unsafe.Add(batch, row*width), scatter)
		copy(unsafe.Slice((*byte)(dst), width), unsafe.Slice((*byte)(src), width))
	}
}

func orient(inRing, inBatch unsafe.Pointer, scatter bool) (dst, src unsafe.Pointer) {
	if scatter {
		return inRing, inBatch
	}
	return inBatch, inRing
}
