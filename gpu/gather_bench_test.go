//go:build cuda

package gpu

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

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

func (p *pixelBench) reserve(size int) device.Span {
	span, err := p.card.Reserve(size)
	p.want(err, nil)
	p.Cleanup(func() { p.card.Free(span) })
	return span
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
	columns, offset := make([]device.Column, len(pixelWidths)), 0
	for i, width := range pixelWidths {
		columns[i] = device.Column{
			Ring: p.ring.Slice(offset, p.ring.Size), Stride: pixelStride, Width: width, Slots: slots,
			Batch: p.batch.Slice(offset*len(slots), (offset+width)*len(slots)),
		}
		offset += width
	}
	p.want(p.Gather(columns), nil)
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

// microseconds times a burst of calls up to the end of their work, and divides by their number.
func (p *pixelBench) microseconds(call func()) float64 {
	const burst = 20
	start := time.Now()
	for range burst {
		call()
	}
	p.want(p.Wait(), nil)
	return time.Since(start).Seconds() * 1e6 / burst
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
	var gathers, copies, ratios []float64
	for b.Loop() {
		gather, plain := p.microseconds(func() { p.gather() }), p.microseconds(p.copy)
		gathers, copies, ratios = append(gathers, gather), append(copies, plain), append(ratios, plain/gather)
	}
	quartile := func(values []float64, nth int) float64 {
		return slices.Sorted(slices.Values(values))[len(values)*nth/4]
	}
	b.ReportMetric(quartile(gathers, 2), "gather-us")
	b.ReportMetric(quartile(copies, 2), "copy-us")
	b.ReportMetric(quartile(ratios, 1), "ratio-q1")
	b.ReportMetric(quartile(ratios, 2), "ratio")
	b.ReportMetric(quartile(ratios, 3), "ratio-q3")
}
