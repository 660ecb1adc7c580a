package buffer_test

import (
	"fmt"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func (tr *trial) sample() {
	n, newest, distinct := 1+tr.random.IntN(30), tr.capacity, tr.kind == "fifo" || tr.kind == "uniform" && !tr.limited && tr.chance(3)
	normalize, steps, future := pick(tr.random, "batch", "table", "none"), 0, false
	query := fmt.Sprintf("seed=%d&beta=0.5&normalize=%s", tr.random.Int(), normalize)
	if tr.kind == "uniform" && !tr.isPool() && !tr.limited && tr.chance(3) {
		newest = max(tr.length, 1) + tr.random.IntN(tr.capacity)
		query += fmt.Sprint("&newest=", newest)
		tr.seen["newest"]++
	}
	starts := tr.starts(newest)
	if distinct {
		n = 1 + tr.random.IntN(max(1, len(starts)))
		query += map[string]string{"uniform": "&replace=false"}[tr.kind]
	}
	if tr.episodes && tr.length == 0 && tr.chance(2) {
		steps = pick(tr.random, 1, 2, 3, 7, 100)
		query += fmt.Sprint("&gamma=0.5&n_step=", steps)
	} else if future = tr.episodes && tr.length == 0; future {
		query += "&future=x"
	}
	path := fmt.Sprintf("table/t/sample?n=%d&%s", n, query)
	if total, _ := tr.masses(starts); total == 0 {
		tr.Refuse(path, "", fault.NotReady)
		return
	}
	if len(tr.rows)+tr.room() < tr.capacity {
		tr.seen["draw among holes"]++
	}
	batch, drawn := tr.Do(path, ""), []*row{}
	for window := range slices.Chunk(batch.Numbers("_id"), max(tr.length, 1)) {
		r := tr.find(int(window[0]))
		if !slices.Contains(starts, r) || tr.mass(r) == 0 || distinct && slices.Contains(drawn, r) {
			tr.t.Fatalf("%s drew %s", path, batch["_id"])
		}
		drawn = append(drawn, r)
	}
	tr.compareWeights(batch, drawn, starts, normalize)
	tr.compareDraws(batch, drawn, steps, future)
	if tr.sampled += n; tr.kind == "fifo" {
		tr.compareRows(batch, starts[:n], "_id")
		for _, r := range drawn {
			tr.remove(r.id)
		}
		tr.seen["queue"]++
	}
}

func (tr *trial) compareWeights(batch graphtest.Reply, drawn, starts []*row, normalize string) {
	total, least := tr.masses(starts)
	_, leastDrawn := tr.masses(drawn)
	base := map[string]float64{"batch": leastDrawn, "table": least, "none": total / float64(len(starts))}[normalize]
	if tr.kind == "fifo" {
		total = 1
	}
	var probabilities, weights []float64
	for _, r := range drawn {
		probabilities, weights = append(probabilities, tr.mass(r)/total), append(weights, math.Pow(tr.mass(r)/base, -0.5))
	}
	tr.Match(batch, `{"_probability": `+list(probabilities)+`, "_weight": `+list(weights)+`}`)
}

func (tr *trial) compareDraws(batch graphtest.Reply, drawn []*row, steps int, future bool) {
	var want []*row
	for i, r := range drawn {
		switch {
		case tr.length > 0:
			window := tr.following(r, tr.length)
			want = append(want, tr.padded(window)...)
			tr.seen["window"]++
			tr.seen[fmt.Sprintf("%s after %d", tr.ends, tr.length)]++
			tr.seen["padding"] += tr.length - len(window)
		case steps > 0:
			joined, discount := tr.nStep(r, steps, 0.5)
			if want = append(want, joined); !graphtest.Near(batch.Numbers("_discount")[i:i+1], []float64{discount}) {
				tr.t.Fatalf("the discount of row %d is number %d of %s, want %v", r.id, i, batch["_discount"], discount)
			}
			tr.seen["n-step"]++
		default:
			want = append(want, r)
		}
		if future {
			x := batch.Numbers("_future.x")[i]
			if !slices.ContainsFunc(tr.following(r, tr.capacity), func(later *row) bool { return later.x == x }) {
				tr.t.Fatalf("x = %v is not in the future of row %d", x, r.id)
			}
			tr.seen["future"]++
		}
	}
	tr.compareRows(batch, want, append(tr.fields(), "_id")...)
	if tr.length > 0 {
		tr.compareRows(batch, want, "_mask")
	}
}
