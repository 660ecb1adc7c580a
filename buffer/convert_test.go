package buffer_test

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// The table is copied in several parts, and its ring wraps at one moment of that or another. The part that names
// a new row may then come before the one that names the gap in front of it.
func TestACopiedRowNeverContinuesOneWhoseGapIsStillToBeCopied(t *testing.T) {
	ownStreams := func(n int) string {
		streams := make([]int, n)
		for i := range streams {
			streams[i] = i
		}
		return fmt.Sprintf(`{"x": %s, "_stream": %[1]s}`, list(streams))
	}
	moment := 1
	for interrupted := true; interrupted; moment += 4 {
		r, left := graphtest.New(t), moment
		r.Make("table/t", definition(200, `"x": {"dtype": "int32"}, "pad": {"dtype": "uint8", "shape": [16384], "default": 1}`,
			`"episodes": {"terminated": "", "truncated": ""}`))
		r.Do("table/t/append", ownStreams(200))
		interrupted = false
		r.Check(r.Copy(between{context.Background(), func() {
			if left--; left == 0 && !holdsWriters(r) {
				r.Do("table/t/append?since=200", `{"x": 0, "_stream": 170}`)
				r.Do("table/t/append", ownStreams(150))
				interrupted = true
			}
		}}, graph.CopyRequest{From: "t", To: "c"}))
		const scan = "/scan?gaps=true&fields=x"
		if was, is := r.Do("table/t"+scan, ""), r.Do("table/c"+scan, ""); !reflect.DeepEqual(was, is) {
			t.Fatalf("after appends at step %d the table has %s, and its copy %s", moment, was, is)
		}
		graphtest.Close(t, r.Engine)
	}
	if moment < 16 {
		t.Errorf("the copy had only %d steps", moment)
	}
}

func shrink(ctx context.Context, r *graphtest.Rig, to string, capacity int) {
	r.Check(r.Copy(ctx, graph.CopyRequest{From: "t", To: to, Patch: fmt.Appendf(nil, `{"capacity": %d}`, capacity)}))
}

// At one moment of the alter or another, the worst row becomes the best, and the best is removed.
func TestASmallerPoolKeepsTheRowsWithTheHighestPrioritiesAtTheEndOfTheAlter(t *testing.T) {
	defer buffer.CopyInSteps(1, 1)()
	for moment, interrupted := 1, true; interrupted; moment++ {
		r, left := graphtest.New(t), moment
		r.Make("table/t", definition(6, `"x": {"dtype": "int32"}`, `"evict": "lowest"`))
		r.Do("table/t/append", `{"x": [0, 1, 2, 3, 4, 5], "_priority": [-0.0, 9, 7, 8, 7, 1]}`)
		interrupted = false
		shrink(between{context.Background(), func() {
			if left--; left == 0 && !holdsWriters(r) {
				r.Do("table/t/update", `{"_id": 0, "_priority": 20}`)
				r.Do("table/t/remove", `{"_id": 1}`)
				interrupted = true
			}
		}}, r, "t", 3)
		r.Expect("table/t/scan", "", map[bool]string{false: `{"x": [1, 3, 4]}`, true: `{"x": [0, 3, 4], "_priority": [20, 8, 7]}`}[interrupted])
		r.Check(r.Engine.Check())
		graphtest.Close(t, r.Engine)
	}
}

func TestASmallerReservoirStaysEvenAndARandomPoolKeepsAnyRowsAlike(t *testing.T) {
	for evict, appended := range map[string]int{"reservoir": 8000, "random": 4000} {
		r := graphtest.New(t)
		r.Make("table/t", poolOf(4000, evict))
		r.Do("table/t/append", numbered(0, appended, false))
		if shrink(t.Context(), r, "t", 1000); evict == "reservoir" {
			r.Do("table/t/append", numbered(appended, 2*appended, false))
			appended *= 2
		}
		var quarters [4]int
		for _, id := range r.Do("table/t/scan?fields=_id", "").Numbers("_id") {
			quarters[int(id)*4/appended]++
		}
		if slices.Min(quarters[:]) < 195 || slices.Max(quarters[:]) > 305 { // four standard deviations
			t.Errorf("with %s, the quarters of the ids have %v rows, want about 250 each", evict, quarters)
		}
	}
}
