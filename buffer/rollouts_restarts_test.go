package buffer_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/replayring/replayring/graph"
)

func (ro *rollout) restart() {
	if ro.chance(3) {
		ro.restartFromBusyDump(ro.changes()...)
	} else {
		ro.trial.restart()
	}
	ro.note("restart")
	ro.startTimeAgain()
	if ro.seen["restart"]++; ro.limited { // like the count of samples, it may fall back
		ro.balance = ro.figure("balance")
	}
}

// restoreCheckpoint takes the table back over changes that the model never sees.
func (ro *rollout) restoreCheckpoint() {
	sets := ro.busyCheckpoint(ro.changes()...)
	ro.note("checkpoint")
	for _, q := range ro.unmodelled() {
		_, _ = ro.try(q)
	}
	ro.note("restore")
	ro.restore(sets)
	ro.voidLeases()
	for _, g := range filter(ro.groups, func(g *group) bool { return g.open }) {
		ro.dropGroup(g, "incomplete")
	}
	ro.seen["restore"]++
}

// busyCopy copies the table in small steps, often with changes between them. The clock stands still meanwhile.
func (ro *rollout) busyCopy(name string, patch object) error {
	ro.note("copy to %s: %s", name, toJSON(patch))
	defer ro.note("copied")
	return ro.copyDuring(name, patch, ro.chance(2), func() { pick(ro.random, ro.changes()...)() })
}

// moveToCopy goes on with a copy of a copy, under the table's name.
func (ro *rollout) moveToCopy() {
	ro.Check(ro.busyCopy("c", object{}))
	ro.Check(ro.Remove(graph.Table, "t"))
	ro.Check(ro.Copy(context.Background(), graph.CopyRequest{From: "c", To: "t"}))
	ro.Check(ro.Remove(graph.Table, "c"))
	ro.voidLeases()
	ro.startTimeAgain()
	ro.seen["copy"]++
}

// alter makes the table larger, and may add a late field or replace a consumer.
func (ro *rollout) alter() {
	to := *ro
	settings := *ro.trial
	to.trial, settings.model = &settings, ro.clone()
	if to.capacity += 1 + ro.random.IntN(4); ro.frames > 0 && !ro.tight {
		to.frames = 100 * to.capacity
	}
	to.axes = nil
	for _, a := range ro.axes {
		to.axes = append(to.axes, &axis{name: a.name, max: a.max, capacity: a.capacity + a.max*(to.capacity-ro.capacity)})
	}
	addsScore := ro.extra["score"] == 0 && ro.chance(2)
	if addsScore {
		to.addLate("score", 1)
	}
	var added *consumer
	if last := len(ro.consumers) - 1; last >= 0 && ro.chance(3) {
		added = to.newConsumer(last)
		added.name = fmt.Sprint("d", len(ro.history))
		to.consumers = slices.Concat(ro.consumers[:last], []*consumer{added})
	}
	ro.Check(ro.busyCopy("t", to.definition()))

	ro.capacity, ro.frames, ro.consumers = to.capacity, to.frames, to.consumers
	for i, a := range ro.axes {
		a.capacity = to.axes[i].capacity
	}
	if addsScore {
		ro.addLate("score", 1)
		for _, r := range ro.rows {
			r.extra["score"], r.extra["_has.score"] = []float64{0}, []float64{0}
		}
	}
	ro.settle()
	ro.startTimeAgain()
	ro.seen["alter"]++
}
