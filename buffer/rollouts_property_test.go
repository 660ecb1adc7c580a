package buffer_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// rolloutFeatures lists the events that the trials must have. Each feature must also meet each other one that it can.
var rolloutFeatures = []feature{
	{events: []string{"queue"}},
	{events: []string{"pool"}, without: []string{"queue", "episodes", "window", "frames"}},
	{events: []string{"rate limit"}, without: []string{"queue"}},
	{events: []string{"ragged", "evicted by an axis", "held by an axis", "row too long", "length changed"}, without: []string{"pool"}},
	{events: []string{"string"}, without: []string{"pool"}},
	{events: []string{"late field set", "late ragged field set", "some rows have it", "row not ready"}},
	{events: []string{
		"oldest", "newest first", "random", "priority", "later pass", "short batch", "budget", "row lacks a need", "consumed window", "own stride",
		"append held", "batch never fits", "row missed",
	}, without: []string{"queue"}},
	{events: []string{
		"ack", "renew", "release", "stale lease", "lease expired", "ack after expiry", "out of attempts", "skipped", "lease outlasts its process", "lease void",
	}, without: []string{"queue"}},
	{events: []string{
		"group filled", "row refused", "sealed early", "sealed at its timeout", "dropped at its timeout", "group in the way", "group falls short",
		"open held", "stale open", "group expired", "group removed", "spent group goes", "consumed group", "part of a group",
	}, without: []string{"queue", "pool", "window"}},
}

func TestRolloutsAgreeWithASlowModel(t *testing.T) {
	seen := runTrials(t, 200, func(tr *trial) {
		ro := newRollout(tr)
		for range 60 {
			pick(ro.random, ro.actions()...)()
			ro.compare()
		}
	})
	if seen == nil {
		return
	}
	for _, f := range rolloutFeatures {
		checkCounts(t, seen, f.events, 5)
	}
	features := slices.Clone(rolloutFeatures)
	features[0].without = []string{"window", "frames", "prioritized"}
	checkMixing(t, features, seen, "episodes", "window", "frames", "prioritized", "removal", "clear", "undone", "restart", "restore", "alter", "copy")
}

func newRollout(tr *trial) *rollout {
	ro := &rollout{trial: tr, dropped: map[string]int{}}
	tr.t.Cleanup(func() {
		if tr.t.Failed() {
			tr.t.Logf("the last requests:\n%s", strings.Join(ro.history[max(0, len(ro.history)-30):], "\n"))
		}
	})
	ro.limited = ro.kind != "fifo" && ro.chance(6)
	ro.chooseGroups()
	ro.chooseFields()
	for i := 0; ro.kind != "fifo" && i < 3 && !ro.chance(6-2*i); i++ {
		ro.consumers = append(ro.consumers, ro.newConsumer(i))
	}
	ro.create(ro.definition())
	for event, has := range map[string]bool{"episodes": ro.episodes, "frames": ro.frames > 0, "pool": ro.isPool(), ro.kind: true} {
		if has {
			ro.seen[event]++
		}
	}
	return ro
}

// These times never fall due together, since the clock moves by whole seconds.
const groupTimeout = 20*time.Second + time.Millisecond

func leaseTime(consumer int) time.Duration {
	return time.Duration(consumer+2) * (5*time.Second + time.Millisecond)
}

func (ro *rollout) chooseGroups() {
	if ro.kind == "fifo" || ro.isPool() || ro.chance(3) || ro.length > 0 && ro.chance(2) {
		return
	}
	if ro.tight { // the model could not tell which rows such a ring evicts, and which go with their groups
		ro.frames, ro.tight = 100*ro.capacity, false
	}
	ro.length, ro.ends, ro.size = 0, "", min(ro.capacity, pick(ro.random, 1, 2, 3, 4, 4))
	ro.capacity = min(ro.capacity, pick(ro.random, 8, 13, 70)) // so that groups often get in the way
	ro.min, ro.maxOpen, ro.timeout = 1+ro.random.IntN(ro.size), pick(ro.random, 0, 0, 2, 5), pick(ro.random, 0, groupTimeout, groupTimeout)
	ro.extra["_group"], ro.extra["_version"] = 1, 1
}

func (ro *rollout) chooseFields() {
	if ro.chance(2) {
		ro.addLate("score", 1)
	}
	if !ro.isPool() && !ro.chance(3) {
		tokens := ro.addAxis("tokens", 6, "ids", "logp")
		if ro.chance(2) {
			tokens.fields = append(tokens.fields, "ref")
			ro.addLate("ref", 0)
		}
	}
	if !ro.isPool() && ro.chance(3) {
		ro.addAxis("text", 9, "text")
	}
}

func (ro *rollout) addLate(name string, numbers int) {
	ro.late, ro.extra[name], ro.extra["_has."+name] = append(ro.late, name), numbers, 1
}

func (ro *rollout) addAxis(name string, longest int, fields ...string) *axis {
	a := &axis{name: name, fields: fields, capacity: longest * ro.capacity, max: longest, before: map[int]int{}}
	if ro.chance(2) {
		// The model does not know when, within a batch, a stream is forgotten and its stride starts anew.
		a.capacity, ro.cramped, ro.stride = longest+ro.random.IntN(3*ro.capacity), true, 1
	}
	ro.axes, ro.extra["_length."+name] = append(ro.axes, a), 1
	for _, field := range fields {
		ro.extra[field] = 0
	}
	return a
}

func (ro *rollout) newConsumer(i int) *consumer {
	c := &consumer{
		name: fmt.Sprint("c", i), order: pick(ro.random, "oldest", "oldest", "newest", "random"), passes: pick(ro.random, 1, 1, 1, 2, 3),
		needs: filter(ro.late, func(string) bool { return ro.chance(2) }), hold: !ro.isPool() && !ro.chance(3), byGroup: ro.size > 0 && ro.chance(2),
		stride: ro.stride, progress: map[int]*progress{},
	}
	if ro.hasPriorities() && ro.chance(2) {
		c.order = "priority"
	}
	if !ro.chance(3) {
		c.lease, c.attempts = leaseTime(i), 1+ro.random.IntN(3)
	}
	if !ro.tight && !ro.cramped {
		c.stride *= pick(ro.random, 1, 2)
	}
	return c
}

// The rate limit, if the table has one.
const drawsPerRow, tolerance = 4, 40

func (ro *rollout) definition() object {
	table, axes, consumers := ro.trial.definition(), object{}, object{}
	for name, field := range map[string]object{
		"ids": {"dtype": "int32", "ragged": "tokens"}, "logp": {"dtype": "float32", "shape": []int{2}, "ragged": "tokens"}, "text": {"dtype": "string"},
		"ref": {"dtype": "int16", "ragged": "tokens", "late": true}, "score": {"dtype": "float32", "late": true},
	} {
		if _, has := ro.extra[name]; has {
			table["fields"].(object)[name] = field
		}
	}
	for _, a := range ro.axes {
		axes[a.name] = object{"capacity": a.capacity, "max": a.max}
	}
	for _, c := range ro.consumers {
		consumers[c.name] = ro.defineConsumer(c)
	}
	if table["ragged"], table["consumers"] = axes, consumers; ro.size > 0 {
		groups := object{"size": ro.size, "min": ro.min}
		if table["groups"] = groups; ro.maxOpen > 0 {
			groups["max_open"] = ro.maxOpen
		}
		if ro.timeout > 0 {
			groups["timeout"] = ro.timeout.String()
		}
	}
	if ro.limited {
		table["rate_limit"] = object{"samples_per_insert": drawsPerRow, "tolerance": tolerance}
	}
	return table
}

func (ro *rollout) defineConsumer(c *consumer) object {
	keys := object{"needs": c.needs, "passes": c.passes, "order": c.order, "hold": c.hold}
	if c.lease > 0 {
		keys["lease"], keys["attempts"] = c.lease.String(), c.attempts
	}
	if c.byGroup {
		keys["by"] = "group"
	}
	if ro.length > 0 {
		keys["stride"] = c.stride
	}
	return keys
}

// changes are the actions that may come between the steps of a dump, a checkpoint or a copy.
func (ro *rollout) changes() []func() {
	changes := []func(){ro.appendRows, ro.appendRows, ro.appendRows, ro.update, ro.seldom(ro.removeRows), ro.seldom(ro.gap), ro.wait}
	for _, c := range ro.consumers {
		if changes = append(changes, func() { ro.consume(c) }, func() { ro.consume(c) }); c.lease > 0 {
			changes = append(changes, func() { ro.endLoans(c) }, func() { ro.endLoans(c) })
		}
	}
	if ro.size > 0 {
		changes = append(changes, ro.appendRows, ro.appendRows, ro.openGroups, ro.openGroups, ro.wait, ro.seldom(ro.seal), ro.seldom(ro.removeGroups), ro.seldom(ro.expire), ro.seldom(ro.abandonGroup))
	}
	return changes
}

func (ro *rollout) actions() []func() {
	return append(ro.changes(), ro.sample, ro.failedGraph, ro.seldom(ro.refusedByJournal), func() {
		pick(ro.random, ro.restart, ro.restart, ro.restoreCheckpoint, ro.alter, ro.moveToCopy, ro.clear, ro.wait, ro.wait, ro.wait, ro.wait)()
	})
}

// compare checks all that can be read of the table against the model.
func (ro *rollout) compare() {
	ro.t.Helper()
	ro.trial.compare()
	info := ro.Info("table/t")
	ro.Match(info.Member("dropped"), toJSON(object{
		"attempts": ro.dropped["attempts"], "incomplete": ro.dropped["incomplete"], "stale": ro.dropped["stale"], "removed": ro.dropped["removed"],
	}))
	for _, c := range ro.consumers {
		ro.Match(info.Member("consumers").Member(c.name), toJSON(object{
			"available": len(ro.available(c)), "leased": len(ro.leased(c)), "finished": c.finished, "expired": c.expired,
		}))
	}
	if open := len(filter(ro.groups, func(g *group) bool { return g.open })); ro.size > 0 {
		ro.Match(info.Member("groups"), toJSON(object{
			"open": open, "sealed": len(ro.groups) - open, "live": len(filter(ro.groups, ro.isLive)), "dropped": ro.droppedGroups,
		}))
	}
	if ro.limited {
		ro.Match(info, toJSON(object{"balance": ro.balance}))
	}
}

// figure returns a number from the table's description.
func (tr *trial) figure(name string) int { return int(tr.Info("table/t").Numbers(name)[0]) }
