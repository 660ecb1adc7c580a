package buffer_test

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

func init() {
	features = append(features, feature{
		events:  []string{"mix", "mix undone"},
		actions: func(tr *trial) []func() { return []func(){tr.seldom(tr.mix)} },
	})
}

// mix draws from the table in two places, with an update that either place may carry.
func (tr *trial) mix() {
	if tr.kind == "fifo" {
		return
	}
	ids, xs, priorities, members := tr.newUpdate()
	before, n, place := tr.clone(), 1+tr.random.IntN(9), tr.random.IntN(2)
	for i, id := range ids {
		if r := tr.find(id); r != nil {
			r.x, r.priority = xs[i], priorities[i]
		}
	}
	for _, id := range ids { // only an id's last priority counts
		if r := tr.find(id); r != nil {
			tr.maxPriority = max(tr.maxPriority, r.priority)
		}
	}
	path := fmt.Sprintf("table/t,t/mix?n.0=%d&n.1=3&seed=%d&beta=0.5&normalize=table", n, tr.random.Int())
	body := `{"_table": ` + list(slices.Repeat([]int{place}, len(ids))) + ", " + members + "}"
	starts := tr.starts(tr.capacity)
	if total, _ := tr.masses(starts); total == 0 {
		tr.Refuse(path, body, fault.NotReady)
		tr.model = before
		tr.seen["mix undone"]++
		return
	}
	batch, drawn := tr.Do(path, body), []*row{}
	for window := range slices.Chunk(batch.Numbers("_id"), max(tr.length, 1)) {
		if drawn = append(drawn, tr.find(int(window[0]))); !slices.Contains(starts, drawn[len(drawn)-1]) {
			tr.t.Fatalf("%s drew %s", path, batch["_id"])
		}
	}
	tr.compareWeights(batch, drawn, starts, "table")
	tr.compareDraws(batch, drawn, 0, false)
	tr.Match(batch, `{"_table": `+list(append(make([]int, n), 1, 1, 1))+`}`)
	tr.sampled += n + 3
	tr.seen["mix"]++
}
