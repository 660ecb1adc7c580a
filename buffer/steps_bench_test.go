package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkSteps draws 8 actions and 2 observations, against a baseline of a table that stores them in each row.
// Episodes last 1,000 steps, and come from one stream or from many that take turns.
func BenchmarkSteps(b *testing.B) {
	const rest = `"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`
	fill := func(obs, action []int, count int, options ...string) *graphtest.Rig {
		r, streams := graphtest.New(b), make([]int64, 500)
		fields := fmt.Sprintf(`"obs": {"dtype": "float32", "shape": %s}, "action": {"dtype": "float32", "shape": %s}, `, list(obs), list(action))
		r.Make("table/t", definition(control.capacity, fields+rest, options...))
		w := workload{obs: spec(tensor.Float32, obs...), action: spec(tensor.Float32, action...)}
		rows := w.rows(len(streams), rand.NewChaCha8([32]byte{}))
		appendRows := r.Call("table/t/append", nil, rows[0], rows[2], rows[3], rows[4], rows[5], graphtest.Vector("_stream", tensor.Int64, streams))
		for from := 0; from < control.capacity; from += len(streams) {
			for i := range streams {
				streams[i], elem.View[bool](rows[4].Data)[i] = int64(i%count), (from+i)/count%1000 == 999
			}
			appendRows()
		}
		return r
	}
	plain := fill([]int{2, 17}, []int{8, 6}, 1).Call("table/t/sample?n=256", nil)
	for _, count := range []int{1, 500} {
		stepped := fill([]int{17}, []int{6}, count, `"episodes": {}`).Call("table/t/sample?n=256&steps=action:0:8,obs:-1:1&pad=edge", nil)
		b.Run(fmt.Sprint("streams", count), func(b *testing.B) { benchtest.Race(b, nothing, plain, stepped) })
	}
}
