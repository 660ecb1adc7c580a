package buffer_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// rolloutJobs returns small requests by name, on a table in which a scan would meet many rows and groups before those that they want:
// as many open groups as it has rows, a quarter of its rows without a reward, and a quarter leased.
func rolloutJobs(b *testing.B, rows int) map[string]func() {
	r := graphtest.On(b, host.New(0), graph.Limits{})
	consumers := object{"holder": object{}}
	for _, order := range []string{"oldest", "newest", "random", "priority"} {
		for _, by := range []string{"row", "group"} {
			consumers[order+"-"+by] = object{"order": order, "by": by, "lease": "1h", "passes": 1 << 30, "hold": false}
		}
	}
	groups := fmt.Sprintf(`"groups": {"size": 4, "timeout": "1h", "max_open": %d}`, 2*rows)
	r.Make("table/t", definition(rows, xAndReward, byPriority, groups, `"consumers": `+toJSON(consumers)))
	r.Call(fmt.Sprint("table/t/open?version=9&n=", rows), nil)()
	r.Call("table/t/append?version=9", nil, graphtest.Vector("x", tensor.Int32, make([]int32, rows/4)))()
	r.Call("table/t/append?version=9", nil, graphtest.Vector("x", tensor.Int32, make([]int32, rows/4*3)), graphtest.Vector("reward", tensor.Float32, make([]float32, rows/4*3)))()

	jobs := map[string]func(){
		"open-remove": func() {
			r.Do("table/t/remove", fmt.Sprintf(`{"_group": %s}`, r.Do("table/t/open?version=9", "")["_group"]))
		},
		"open-seal": func() {
			r.Do("table/t/seal", fmt.Sprintf(`{"_group": %s}`, r.Do("table/t/open?version=9", "")["_group"]))
		},
		"held-append": func() { r.Refuse("table/t/append?version=9", `{"x": [0, 0, 0, 0]}`, fault.NotReady) },
		"not-ready":   func() { r.Refuse(fmt.Sprint("table/t/consume?consumer=oldest-group&n=", rows/4), "", fault.NotReady) },
		"describe":    func() { r.Info("table/t") },
	}
	for name := range consumers {
		if keys := consumers[name].(object); len(keys) > 0 {
			r.Call(fmt.Sprintf("table/t/consume?consumer=%s&n=%d", name, rows/map[any]int{"row": 4, "group": 16}[keys["by"]]), nil)()
			jobs["consume-ack/"+name] = func() { r.Do("table/t/ack?consumer="+name, leases(r.Do("table/t/consume?n=4&consumer="+name, ""), "")) }
		}
	}

	r.Make("table/versions", definition(rows, plainX, groups))
	r.Call(fmt.Sprintf("table/versions/open?version=%d&n=%d", 1<<40, rows), nil)()
	version := 0
	jobs["open-expire"] = func() {
		r.Do(fmt.Sprint("table/versions/open?version=", version), "")
		version++
		r.Do(fmt.Sprint("table/versions/expire?below=", version), "")
	}
	return jobs
}

// BenchmarkRolloutsScanNothing sets each request on a table of ten times the size against a baseline of the same on the usual one.
// A speedup near 1 is no growth, and a scan would give about 0.1.
func BenchmarkRolloutsScanNothing(b *testing.B) {
	usual, large := rolloutJobs(b, 1<<15), rolloutJobs(b, 10<<15)
	for _, name := range slices.Sorted(maps.Keys(usual)) {
		b.Run(name, func(b *testing.B) { benchtest.Race(b, func() {}, usual[name], large[name]) })
	}
}
