package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkLastAxis moves stacks whose frames are joined on the last axis, against a baseline of the same on the first.
func BenchmarkLastAxis(b *testing.B) {
	for _, c := range []struct {
		name          string
		stack, planes int
	}{{"grey", 4, 1}, {"colour", 3, 3}} {
		w := workload{capacity: 1000, obs: spec(tensor.Uint8, c.stack*c.planes, 84, 84), action: spec(tensor.Int64)}
		frames := fmt.Sprintf(`"frames": {"fields": ["obs", "next_obs"], "stack": %d, "capacity": %d`, c.stack, 2*c.stack*w.capacity)
		first := w.subject(b, frames+"}")
		w.obs = spec(tensor.Uint8, 84, 84, c.stack*c.planes)
		last := w.subject(b, frames+`, "axis": -1}`)
		appendFirst, appendLast := first.Call("table/t/append", nil, first.rows(50, first.random)...), last.Call("table/t/append", nil, last.rows(50, last.random)...)
		for range w.capacity / 50 {
			appendFirst()
			appendLast()
		}
		b.Run(c.name+"/append50", func(b *testing.B) { benchtest.Race(b, nothing, appendFirst, appendLast) })
		for _, n := range []int{32, 256} {
			b.Run(fmt.Sprintf("%s/sample%d", c.name, n), func(b *testing.B) {
				path := fmt.Sprint("table/t/sample?n=", n)
				benchtest.Race(b, nothing, first.Call(path, nil), last.Call(path, nil))
			})
		}
	}
}
