package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkFollowing appends to a full table whose episodes are followed, against a baseline in which they are not.
// Streams take turns row by row, or come at random, and episodes last 200 steps. There is no transport, and no work in the background.
func BenchmarkFollowing(b *testing.B) {
	for _, c := range []struct {
		batch, streams int
		shuffled       bool
	}{
		{1, 1, false}, {1, 4096, true}, {16, 1, false}, {16, 16, false}, {256, 1, false}, {256, 256, false},
		{4096, 1, false}, {4096, 4096, false}, {256, 4096, true},
	} {
		b.Run(fmt.Sprintf("batch=%d,streams=%d,shuffled=%t", c.batch, c.streams, c.shuffled), func(b *testing.B) {
			w := control
			w.capacity = 100_000
			s, streams := w.subject(b, `"episodes": {}`), make([]int64, c.batch)
			var following func(bool)
			s.Check(s.Inspect("t", func(t inspect.Table) error { following = buffer.SwitchFollowing(t); return nil }))
			rows := append(s.rows(c.batch, s.random), graphtest.Vector("_stream", tensor.Int64, streams))
			appendRows, ends, appended := s.Call("table/t/append", nil, rows...), elem.View[bool](rows[4].Data), 0
			for i := range c.batch {
				elem.View[float32](rows[3].Data)[i] = 1
			}
			random := rand.New(s.random)
			prepare := func() {
				for i := range streams {
					stream, step := appended%c.streams, appended/c.streams
					if c.shuffled {
						stream = random.IntN(c.streams)
					}
					streams[i], ends[i] = int64(stream), (stream+step)%200 == 199
					appended++
				}
			}
			for appended < w.capacity {
				prepare()
				appendRows()
			}
			benchtest.Race(b, prepare, func() { following(false); appendRows() }, func() { following(true); appendRows() })
		})
	}
}
