package buffer_test

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/random"
)

func init() {
	rows.NewKey = func() random.Key { return random.New(1) } // so that every run makes the same choices
	features = append(features, feature{
		events:  []string{"evict random", "evict reservoir", "evict lowest", "new row evicted"},
		without: []string{"episodes", "window", "indexed frames", "step ahead"},
		define: func(tr *trial, table, _ object) {
			if tr.isPool() {
				table["evict"] = tr.evict
			}
		},
		appended: (*trial).settleEvictions,
	})
}

// chooseEviction comes before the other features' choices, since a pool rules some of them out.
func (tr *trial) chooseEviction() {
	if tr.kind != "fifo" && tr.chance(4) {
		tr.evict, tr.episodes = pick(tr.random, "random", "reservoir", "lowest"), false
	}
}

// settleEvictions takes out the rows that the model of a pool has beyond its capacity. Where the choice
// is random, it checks what it can of the table's, and follows that. evict_test.go tests the odds.
func (tr *trial) settleEvictions() {
	if len(tr.rows) <= tr.capacity {
		return
	}
	if tr.evict == "lowest" { // keeping the best of all is the same as evicting the worst at each row
		best := slices.SortedFunc(slices.Values(tr.rows), func(a, b *row) int { return cmp.Or(cmp.Compare(b.priority, a.priority), b.id-a.id) })
		tr.rows = slices.DeleteFunc(tr.rows, func(r *row) bool { return !slices.Contains(best[:tr.capacity], r) })
	} else {
		held := tr.Do("table/t/scan?fields=_id", "").Numbers("_id")
		tr.rows = slices.DeleteFunc(tr.rows, func(r *row) bool { return !slices.Contains(held, float64(r.id)) })
	}
	newestHeld := tr.find(tr.next-1) != nil
	if len(tr.rows) != tr.capacity || tr.evict == "random" && !newestHeld {
		tr.t.Fatalf("a full table keeps %d of the model's rows, and the newest: %v", len(tr.rows), newestHeld)
	}
	if tr.seen["evict "+tr.evict]++; !newestHeld {
		tr.seen["new row evicted"]++
	}
}
