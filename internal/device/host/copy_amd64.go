//go:build !purego && !race

package host

import (
	"golang.org/x/sys/cpu"

	"github.com/replayring/replayring/internal/device"
)

const (
	// A wide field is copied as three runs side by side, which keeps more of its cache misses under way than one run does.
	// Two and four measured no faster.
	runs = 3
	// A shorter run than this ends before the processor's prefetcher is of much use.
	shortestRun = 4096
)

// copyBlock is copyBlockPortably, and also prefetches the ring at the next slots, of which there are as many.
func copyBlock(fields []field, first int, slots, next []int32, scatter bool) {
	switch {
	case !cpu.X86.HasAVX2:
		copyBlockPortably(fields, first, slots, scatter)
	case scatter:
		scatterBlock(fields, first, slots, &next[0])
	default:
		gatherBlock(fields, first, slots, &next[0])
	}
}

// copyCold is copy for wide fields that are not in the cache.
func copyCold(dst, src []byte) {
	if len(dst) < runs*shortestRun {
		copy(dst, src)
		return
	}
	copyInRuns(dst, src, false)
}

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

// gatherBlock and scatterBlock need at least one field and one slot.
//
//go:noescape
func gatherBlock(fields []field, first int, slots []int32, next *int32)

//go:noescape
func scatterBlock(fields []field, first int, slots []int32, next *int32)

// copyLines copies three runs that lie end to end. dst starts a cache line, and a run is one or more whole lines.
//
//go:noescape
func copyLines(dst, src *byte, run int, uncached bool)

// prefetchExtents starts to fetch the first and the last byte of each extent, which is all of a short one.
//
//go:noescape
func prefetchExtents(ring []byte, width int, extents []device.Extent)

func finishUncached()
