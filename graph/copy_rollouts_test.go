package graph_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/replayring/replayring/internal/testing/graphtest"
)

// A generator, a scorer and a trainer wait for each other on a small table, which is altered until they are done.
func TestEveryGroupIsScoredAndTrainedOnOnceAcrossAlters(t *testing.T) {
	const groups = 60
	r := graphtest.New(t)
	r.Make("table/t", tableOf(8, `"ids": {"dtype": "int32", "ragged": "tokens"}, "ref": {"dtype": "int32", "ragged": "tokens", "late": true}`,
		`"ragged": {"tokens": {"capacity": 30}}`, `"groups": {"size": 2, "max_open": 3}`,
		`"consumers": {"score": {"needs": [], "lease": "1h"}, "train": {"by": "group"}}`))
	var working atomic.Int32
	var workers sync.WaitGroup
	do := func(path, body string, args ...any) graphtest.Reply {
		reply, err := r.Try(t.Context(), "table/t/"+path+"&timeout=1m", fmt.Sprintf(body, args...))
		if err != nil {
			t.Errorf("%s: %v", path, err)
		}
		return reply
	}
	repeat := func(n int, step func(i int)) {
		working.Add(1)
		workers.Go(func() {
			defer working.Add(-1)
			for i := 0; i < n && !t.Failed(); i++ {
				step(i)
			}
		})
	}
	repeat(groups, func(i int) {
		group := do("open?n=1", "")["_group"]
		for row := range 2 {
			do("append?", `{"_group": %s, "ids": [[%d%s]]}`, group, i, strings.Repeat(", 7", (i+row)%4))
		}
	})
	repeat(2*groups, func(int) {
		row := do("consume?consumer=score&n=1", "")
		if found := do("ack?consumer=score", `{"_id": %s, "_lease": %s, "ref": %s}`, row["_id"], row["_lease"], row["ids"])["_found"]; string(found) != "[true]" {
			t.Errorf("the ack of row %s found %s", row["_id"], found)
		}
	})
	repeat(groups, func(i int) {
		rows := do("consume?consumer=train&n=1", "")
		if !slices.Equal(rows.Numbers("_group"), []float64{float64(i), float64(i)}) || !slices.Equal(rows.Numbers("ref"), rows.Numbers("ids")) {
			t.Errorf("in place of group %d the trainer got %s", i, rows)
		}
	})
	for i := 0; working.Load() > 0; i++ {
		if err := copyT(r, "t", fmt.Sprintf(`{"capacity": %d, "ragged": {"tokens": {"capacity": %d}}}`, 8+i%2, 30+i%3)); err != nil {
			t.Error(err)
			break
		}
	}
	workers.Wait()
	r.Match(r.Info("table/t"), fmt.Sprintf(`{"appended": %d}`, 2*groups))
}
