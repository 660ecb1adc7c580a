package buffer_test

import (
	"context"
	"fmt"
	"reflect"
	"testing"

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
