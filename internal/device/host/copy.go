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

// ends returns where a row's field goes, and where it comes from.
func (f field) ends(row int, slot int32, scatter bool) (dst, src unsafe.Pointer) {
	inRing, inBatch := unsafe.Add(f.ring, int(slot)*f.stride), unsafe.Add(f.batch, row*f.width)
	if scatter {
		return inRing, inBatch
	}
	return inBatch, inRing
}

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
	for _, f := range fields {
		copyField(f, first, slots, scatter)
	}
}

// touch reads a byte in each cache line of some fields in the ring. No read depends on another, so their misses
// overlap. It returns their sum, and is not inlined, so that the compiler keeps them.
//
//go:noinline
func touch(fields []field, slots []int32) (sum byte) { //nolint:unparam // see above
	for _, f := range fields {
		for _, slot := range slots {
			if slot < 0 {
				continue
			}
			bytes := unsafe.Slice((*byte)(unsafe.Add(f.ring, int(slot)*f.stride)), min(f.width, touchedBytes))
			for at := len(bytes) - 1; at > 0; at -= cacheLine {
				sum += bytes[at]
			}
			sum += bytes[0]
		}
	}
	return sum
}

func copyField(f field, first int, slots []int32, scatter bool) {
	switch {
	case f.width > 32:
		copyMedium(f, first, slots, scatter)
	case f.width >= 16:
		copyEnds[[16]byte](f, first, slots, scatter)
	case f.width >= 8:
		copyEnds[[8]byte](f, first, slots, scatter)
	case f.width >= 4:
		copyEnds[[4]byte](f, first, slots, scatter)
	case f.width >= 2:
		copyEnds[[2]byte](f, first, slots, scatter)
	default:
		copyEnds[byte](f, first, slots, scatter)
	}
}

// copyEnds copies a field that is one to two Ts wide. Two fixed-size moves, of the first T and the last, cover
// any such width with no loop. They may overlap.
func copyEnds[T any](f field, first int, slots []int32, scatter bool) {
	last := f.width - int(unsafe.Sizeof(*new(T)))
	for i, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := f.ends(first+i, slot, scatter)
		*(*T)(dst) = *(*T)(src)
		*(*T)(unsafe.Add(dst, last)) = *(*T)(unsafe.Add(src, last))
	}
}

func copyMedium(f field, first int, slots []int32, scatter bool) {
	for i, slot := range slots {
		if slot < 0 {
			continue
		}
		dst, src := f.ends(first+i, slot, scatter)
		if f.width > inlineBytes {
			copy(unsafe.Slice((*byte)(dst), f.width), unsafe.Slice((*byte)(src), f.width))
			continue
		}
		for at := 0; at < f.width-32; at += 32 {
			copy32(dst, src, at)
		}
		copy32(dst, src, f.width-32)
	}
}

// copy32 is written as two halves because the compiler inlines no larger copy that might overlap.
func copy32(dst, src unsafe.Pointer, at int) {
	d, s := (*[2][16]byte)(unsafe.Add(dst, at)), (*[2][16]byte)(unsafe.Add(src, at))
	d[0] = s[0]
	d[1] = s[1]
}
