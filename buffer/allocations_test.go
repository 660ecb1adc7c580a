// The race detector makes pools drop things at random.
//go:build !race

package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

func TestAllocationsDoNotGrowWithTheBatch(t *testing.T) {
	w := control
	w.capacity = 4096
	for _, options := range [][]string{nil, {withPriorities}, {withPriorities, `"episodes": {}`}, {`"episodes": {}, "sequence": {"length": 2}`}} {
		s := w.subject(t, options...)
		allocations := func(n int) float64 {
			rows := append(s.rows(n, s.random), graphtest.Vector("_stream", tensor.Int64, make([]int64, n)))
			ids := graphtest.Vector("_id", tensor.Int64, make([]int64, n))
			calls := []func(){
				s.Call("table/t/append", func(out []tensor.Tensor) { copy(ids.Data, out[0].Data) }, rows...),
				s.Call(fmt.Sprint("table/t/sample?n=", n), nil), s.Call("table/t/update", nil, ids, rows[3]), s.Call("table/t/get", nil, ids),
				s.Call("table/t/remove", nil, graphtest.Vector("_id", tensor.Int64, elem.View[int64](ids.Data)[1:n/2])),
			}
			least := 1e9 // of several tries, since a collection may empty the pools
			for range 5 {
				least = min(least, testing.AllocsPerRun(1, func() {
					for _, call := range calls {
						call()
					}
				}))
			}
			return least
		}
		if small, large := allocations(4), allocations(1024); small != 0 || large != 0 {
			t.Errorf("%v: %v allocations for 4 rows and %v for 1,024, want none", options, small, large)
		}
	}
}
