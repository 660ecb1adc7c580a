//go:build !amd64 || purego || race

package host

import "github.com/replayring/replayring/internal/device"

func copyBlock(fields []field, first int, slots, _ []int32, scatter bool) {
	copyBlockPortably(fields, first, slots, scatter)
}

func copyCold(dst, src []byte)     { copy(dst, src) }
func copyUncached(dst, src []byte) { copy(dst, src) }
func finishUncached()              {}

// prefetchExtents reads the first and the last byte of each extent, for the reason that touch does.
//
//go:noinline
func prefetchExtents(ring []byte, width int, extents []device.Extent) (sum byte) {
	for _, e := range extents {
		if at := int(e.Slot) * width; e.Slot >= 0 && e.Count > 0 {
			sum += ring[at] + ring[at+int(e.Count)*width-1]
		}
	}
	return sum
}
