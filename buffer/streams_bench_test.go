package buffer_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// forgetful is a journal that keeps nothing, so that only the table's share of logging is timed.
type forgetful struct{ graphtest.Journal }

func (*forgetful) Record(*effect.Set) (int64, error) { return 0, nil }

// BenchmarkStreams appends control rows with a _step, as a writer does, to a full table. Episodes end at random,
// after 200 steps on average. It reports the median append, with no transport.
//
// A case's name says how it differs from one step of 4,096 environments, which come in the same order each time.
func BenchmarkStreams(b *testing.B) {
	const episodes, windows = `"episodes": {}`, `"sequence": {"length": 64}`
	for _, c := range []struct {
		name          string
		rows, streams int
		options       []string
	}{
		{"no episodes", 4096, 4096, nil},
		{"step", 4096, 4096, []string{episodes}},
		{"sparse", 4096, 4096, []string{episodes}},
		{"shuffled", 4096, 4096, []string{episodes}},
		{"sparse,shuffled", 4096, 4096, []string{episodes}},
		{"256 streams in turns", 4096, 256, []string{episodes}},
		{"256 streams in runs", 4096, 256, []string{episodes}},
		{"1 stream", 4096, 1, []string{episodes}},
		{"prioritized", 4096, 4096, []string{episodes, withPriorities}},
		{"windows", 4096, 4096, []string{episodes, windows}},
		{"prioritized windows", 4096, 4096, []string{episodes, windows, withPriorities}},
		{"logged", 4096, 4096, []string{episodes}},
		{"16 rows", 16, 16, []string{episodes}},
		{"1 row", 1, 1, []string{episodes}},
		{"1 row,no episodes", 1, 1, nil},
	} {
		b.Run(c.name, func(b *testing.B) {
			w := control
			w.capacity = min(w.capacity, 50_000*c.rows) // or filling it would take seconds
			s := w.subject(b, c.options...)
			if c.name == "logged" {
				s.Check(s.Resume(&forgetful{}))
			}
			random, ids, counts := rand.New(rand.NewPCG(1, 2)), make([]int64, c.streams), make([]int64, c.streams)
			for i := range ids {
				if ids[i] = int64(i); strings.Contains(c.name, "sparse") {
					ids[i] = random.Int64()
				}
			}
			order, streams, steps := make([]int, c.rows), make([]int64, c.rows), make([]int64, c.rows)
			for row := range order {
				if order[row] = row % c.streams; strings.Contains(c.name, "runs") {
					order[row] = row * c.streams / c.rows
				}
			}
			rows := s.rows(c.rows, s.random)
			for row := range order {
				elem.View[float32](rows[3].Data)[row] = 1
			}
			if c.options != nil {
				rows = append(rows, graphtest.Vector("_stream", tensor.Int64, streams), graphtest.Vector("_step", tensor.Int64, steps))
			}
			appendRows, ends, shuffled := s.Call("table/t/append", nil, rows...), elem.View[bool](rows[4].Data), strings.Contains(c.name, "shuffled")
			step := func() time.Duration {
				if shuffled {
					random.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
				}
				for row, i := range order {
					streams[row], steps[row], ends[row] = ids[i], counts[i], random.IntN(200) == 0
					counts[i]++
				}
				began := time.Now()
				appendRows()
				return time.Since(began)
			}
			for range 1 + s.capacity/c.rows {
				step()
			}
			var times []time.Duration
			for b.Loop() {
				times = append(times, step())
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2]), "ns/op")
			s.Check(s.Remove("table", "t")) // spares it the slow checks of a test's end
		})
	}
}
