package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkThreeSteps draws 3-step transitions, against a baseline of single rows from the same table.
// Episodes last 1,000 steps, and come from one stream or from many that take turns.
func BenchmarkThreeSteps(b *testing.B) {
	for _, count := range []int{1, 500} {
		s, streams := control.subject(b, `"episodes": {}`), make([]int64, 500)
		rows := append(s.rows(len(streams), s.random), graphtest.Vector("_stream", tensor.Int64, streams))
		appendRows := s.Call("table/t/append", nil, rows...)
		for from := 0; from < s.capacity; from += len(streams) {
			for i := range streams {
				streams[i], elem.View[bool](rows[4].Data)[i] = int64(i%count), (from+i)/count%1000 == 999
			}
			appendRows()
		}
		for _, n := range []int{256, 32768} {
			b.Run(fmt.Sprintf("streams%d/sample%d", count, n), func(b *testing.B) {
				path := fmt.Sprint("table/t/sample?n=", n)
				benchtest.Race(b, nothing, s.Call(path, nil), s.Call(path+"&n_step=3", nil))
			})
		}
	}
}
