//go:build cuda

package gpu

import (
	"slices"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device"
)

func (r raw) reserve(size int) device.Span {
	span, err := r.card.Reserve(size)
	r.want(err, nil)
	r.Cleanup(func() { r.card.Free(span) })
	return span
}

// packed returns the columns of fields that lie side by side in a ring, and one after another in a batch.
func packed(ring device.Span, stride int, widths []int, slots []int32, batch device.Span) (columns []device.Column) {
	rowBytes, offset := 0, 0
	for _, width := range widths {
		rowBytes += width
	}
	rows := batch.Size / rowBytes
	for _, width := range widths {
		columns = append(columns, device.Column{
			Ring: ring.Slice(offset, ring.Size), Stride: stride, Width: width, Slots: slots, Batch: batch.Slice(offset*rows, (offset+width)*rows),
		})
		offset += width
	}
	return columns
}

// microseconds times a burst of calls up to the end of their work, and divides by their number.
func (r raw) microseconds(call func()) float64 {
	const burst = 20
	start := time.Now()
	for range burst {
		call()
	}
	r.want(r.Wait(), nil)
	return time.Since(start).Seconds() * 1e6 / burst
}

// race times two calls in turns, and reports what the GPU kit reads: their medians, and the quartiles of our speed over the baseline's.
func (r raw) race(b *testing.B, ours, baseline func()) {
	var ourTimes, baseTimes, ratios []float64
	for b.Loop() {
		our, base := r.microseconds(ours), r.microseconds(baseline)
		ourTimes, baseTimes, ratios = append(ourTimes, our), append(baseTimes, base), append(ratios, base/our)
	}
	quartile := func(values []float64, nth int) float64 {
		return slices.Sorted(slices.Values(values))[len(values)*nth/4]
	}
	b.ReportMetric(quartile(ourTimes, 2), "our-us")
	b.ReportMetric(quartile(baseTimes, 2), "baseline-us")
	b.ReportMetric(quartile(ratios, 1), "ratio-q1")
	b.ReportMetric(quartile(ratios, 2), "ratio")
	b.ReportMetric(quartile(ratios, 3), "ratio-q3")
}
