//go:build !purego && !race

package host

import "golang.org/x/sys/cpu"

const (
	// Rows are prefetched this far ahead, which hides the latency of memory and fits the first-level cache.
	aheadRows  = 16
	aheadBytes = 8 << 10

	// A wide field is copied as three runs side by side. The processor prefetches each, which one run leaves it too few
	// misses for. Two and four measured slower.
	runs = 3
)

// copyNarrow is copyNarrowPortably, a whole row at a time.
func copyNarrow(fields []field, first int, slots []int32, scatter bool) {
	if !cpu.X86.HasAVX2 {
		copyNarrowPortably(fields, first, slots, scatter)
		return
	}
	// Assembly cannot be preempted, so each call is kept short.
	const most = 1024
	ahead := rowsIn(aheadBytes, fields, aheadRows)
	for from := 0; from < len(slots); from += most {
		copyRows(fields, first+from, slots[from:min(len(slots), from+most)], ahead, scatter)
	}
}

// copyCold is copy for wide fields that are not in the cache.
func copyCold(dst, src []byte) { copyInRuns(dst, src, false) }

// copyUncached is copyCold with stores that go straight to memory, and so need not read their lines first.
// Other cores see them in order only after finishUncached.
func copyUncached(dst, src []byte) { copyInRuns(dst, src, true) }

func copyInRuns(dst, src []byte, uncached bool) {
	if !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	head := len(dst) - len(aligned(dst, cacheLine))
	tail := len(dst) - (len(dst)-head)%(runs*cacheLine)
	copy(dst[:head], src)
	copyLines(&dst[head], &src[head], (tail-head)/runs, uncached)
	copy(dst[tail:], src[tail:])
}

// copyRows needs a field and a slot. As it copies each row, it prefetches the ring for a later one.
//
//go:noescape
func copyRows(fields []field, first int, slots []int32, ahead int, scatter bool)

// copyLines copies three runs that lie end to end. dst starts a cache line, and a run is one or more whole lines.
//
//go:noescape
func copyLines(dst, src *byte, run int, uncached bool)

func finishUncached()
