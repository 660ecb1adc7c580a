//go:build cuda

package gpu

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
)

// The pixels workload: obs, next_obs, action, reward and two flags, packed in a row.
var pixelWidths = []int{4 * 84 * 84, 4 * 84 * 84, 8, 4, 1, 1}

const (
	pixelBytes  = 2*4*84*84 + 14
	pixelStride = pixelBytes + 2
)

type pixelBench struct {
	raw
	rows, batchRows int
	ring, batch     device.Span
	random          *rand.Rand
}

// fill gives every row different bytes, and returns a function that tells them.
func (p *pixelBench) fill() (row func(slot int32) []byte) {
	noise := make([]byte, pixelStride+p.rows)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	for slot := range p.rows {
		p.want(p.copyIn(p.ring.Address+uint64(slot*pixelStride), noise[slot:][:pixelStride]), nil)
	}
	return func(slot int32) []byte { return noise[slot:] }
}

func (p *pixelBench) gather() []int32 {
	slots := make([]int32, p.batchRows)
	for i := range slots {
		slots[i] = p.random.Int32N(int32(p.rows))
	}
	p.want(p.Gather(packed(p.ring, pixelStride, pixelWidths, slots, p.batch)), nil)
	return slots
}

// copy starts at a random place, like the gather, so that neither finds its source in the cache.
func (p *pixelBench) copy() {
	from := p.ring.Address + uint64(p.random.IntN(p.ring.Size-p.batch.Size))&^255
	p.want(p.queue("copying", func(handle cu.Stream) error {
		return cu.MemcpyDtoDAsync(cu.DevicePtr(p.batch.Address), cu.DevicePtr(from), int64(p.batch.Size), handle)
	}), nil)
}

func (p *pixelBench) verify(row func(slot int32) []byte) {
	slots := p.gather()
	got, err := p.Download(p.batch)
	p.want(err, nil)
	p.want(p.Wait(), nil)
	offset := 0
	for _, width := range pixelWidths {
		for _, slot := range slots {
			if !bytes.Equal(got[:width], row(slot)[offset:][:width]) {
				p.Fatalf("slot %d is wrong at offset %d", slot, offset)
			}
			got = got[width:]
		}
		offset += width
	}
}

// BenchmarkPixelsGather interleaves gathers of 1,024 rows, the upload of their slots included, with
// device-to-device copies of as many bytes. The ratio is the gather's speed over the copy's.
func BenchmarkPixelsGather(b *testing.B) {
	p := &pixelBench{raw: newRaw(b), rows: 20_000, batchRows: 1024, random: rand.New(rand.NewPCG(1, 2))}
	if testing.Short() {
		p.rows, p.batchRows = 64, 16
	}
	p.ring, p.batch = p.reserve(p.rows*pixelStride), p.reserve(p.batchRows*pixelBytes)
	p.verify(p.fill())
	p.race(b, func() { p.gather() }, p.copy)
}
