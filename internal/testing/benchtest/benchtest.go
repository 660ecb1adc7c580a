// Package benchtest compares speeds on a machine whose own speed drifts.
package benchtest

import (
	"slices"
	"testing"
	"time"
)

// Race times a baseline and our way of doing the same work, in turns, calling prepare before each.
// It reports their medians, and how many times as fast ours is.
func Race(b *testing.B, prepare, baseline, ours func()) {
	var times [2][]time.Duration
	for b.Loop() {
		for i, way := range []func(){baseline, ours} {
			prepare()
			began := time.Now()
			way()
			times[i] = append(times[i], time.Since(began))
		}
	}
	median := func(times []time.Duration) float64 {
		slices.Sort(times)
		return float64(times[len(times)/2])
	}
	b.ReportMetric(median(times[1]), "ns/op")
	b.ReportMetric(median(times[0]), "baseline-ns/op")
	b.ReportMetric(median(times[0])/median(times[1]), "speedup")
}
