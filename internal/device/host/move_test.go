package host

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/replayring/replayring/internal/device"
)

// The sizes reach each way of copying, and the odd widths and offsets reach each alignment.
func TestLargeMovesAreRightOnAnyNumberOfCores(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	s := must(New(0).Open())
	defer s.Close()
	for _, c := range []struct {
		size   int
		widths []int
	}{
		{coldBytes, []int{68, 3, 129, 1}}, {2 * coldBytes, []int{wideBytes - 1, 8, wideBytes, wideBytes + 191}}, {uncachedBytes, []int{7057, 2}},
		{2 * coldBytes, []int{20_001, 1}}, {2 * coldBytes, []int{7056}}, {uncachedBytes, []int{7056}},
	} {
		stride := 0
		for _, width := range c.widths {
			stride += width
		}
		n := c.size/stride + 1
		ring, batch, slots := make([]byte, n*stride), make([]byte, n*stride), make([]int32, n)
		for i := range slots {
			if slots[i] = int32(i); random.IntN(50) == 0 {
				slots[i] = -1
			}
		}
		for range n / 4 { // which leaves some consecutive, as the frames of a stack are
			a, b := random.IntN(n), random.IntN(n)
			slots[a], slots[b] = slots[b], slots[a]
		}
		must(source.Read(ring))
		var columns []device.Column
		gathered, scattered, offset := make([]byte, len(batch)), make([]byte, len(ring)), 0
		for _, width := range c.widths {
			columns = append(columns, device.Column{Stride: stride, Width: width, Slots: slots, Batch: device.HostSpan(batch[n*offset:][:n*width])})
			for row, slot := range slots {
				if at := int(slot)*stride + offset; slot >= 0 {
					copy(gathered[n*offset+row*width:][:width], ring[at:])
					copy(scattered[at:][:width], ring[at:])
				}
			}
			offset += width
		}
		on := func(ring []byte) []device.Column {
			for i := range columns {
				columns[i].Ring, ring = device.HostSpan(ring), ring[c.widths[i]:]
			}
			return columns
		}
		for _, cores := range []int{1, 2, 3, 8} {
			runtime.GOMAXPROCS(cores)
			back := make([]byte, len(ring))
			copy(batch, ring)
			must(0, s.Gather(on(ring)))
			must(0, s.Scatter(on(back)))
			if !bytes.Equal(batch, gathered) || !bytes.Equal(back, scattered) {
				t.Errorf("%d rows of %v on %d cores: the gather or the scatter is wrong", n, c.widths, cores)
			}
		}
	}
}
