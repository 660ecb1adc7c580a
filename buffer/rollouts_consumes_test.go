package buffer_test

import (
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// loan is a unit as a consume gave it out.
type loan struct {
	unit, lease int
	ids         []int // with -1 for padding
}

// budget bounds a consume by the steps of an axis. The zero value is no bound.
type budget struct {
	axis  *axis
	steps int
}

// left returns the steps that some units leave, which is positive if there is no bound.
func (b budget) left(units ...unit) int {
	if b.axis == nil {
		return 1
	}
	for _, u := range units {
		b.steps -= b.axis.sum(u.rows)
	}
	return b.steps
}

func (ro *rollout) consume(c *consumer) {
	n, bound := 1+ro.random.IntN(pick(ro.random, 2, 5, 12)), budget{}
	least := pick(ro.random, 1, 1, n, 1+ro.random.IntN(n))
	q := request{op: "consume", params: object{"consumer": c.name, "n": n, "seed": ro.random.Int64()}}
	if least < n {
		q.params["at_least"] = least
	}
	if len(ro.axes) > 0 && ro.chance(3) {
		bound = budget{pick(ro.random, ro.axes...), 1 + ro.random.IntN(20)}
		q.params["budget"] = fmt.Sprint(bound.axis.name, ":", bound.steps)
	}
	available := ro.available(c)
	if len(available)+len(ro.leased(c)) < len(filter(ro.units(c), func(u unit) bool { return !c.isDone(u.id) })) {
		ro.seen["row lacks a need"]++
	}
	reply, err := ro.try(q)
	if len(available) < least && bound.left(available...) > 0 {
		if fault.CodeOf(err) != fault.Invalid || ro.canHave(c, least) {
			ro.Refused(err, fault.NotReady)
		}
		return
	}
	ro.Check(err)
	given := ro.compareUnits(c, reply, available, least, n, bound)
	ro.lend(c, given, reply.Numbers("_lease"))
	for event, happened := range map[string]bool{
		c.order: c.order != "newest", "newest first": c.order == "newest", "short batch": len(given) < n, "budget": len(given) < min(n, len(available)),
		"consumed group": c.byGroup, "consumed window": ro.length > 0, "window": ro.length > 0, "own stride": ro.length > 0 && c.stride > ro.stride,
	} {
		if happened {
			ro.seen[event]++
		}
	}
}

// canHave reports whether the table surely could have so many of a consumer's units available at once.
func (ro *rollout) canHave(c *consumer, units int) bool {
	switch {
	case c.byGroup:
		return units*ro.min <= ro.capacity && (ro.maxOpen == 0 || units <= ro.maxOpen)
	case ro.length > 0:
		return (units-1)*c.stride+ro.length <= ro.capacity
	}
	return units <= ro.capacity && (ro.maxOpen == 0 || units <= ro.maxOpen*ro.size)
}

// isSuspect reports whether a unit has failed, and is on its last attempt.
func (c *consumer) isSuspect(u unit) bool { return u.failures > 0 && u.failures == c.attempts-1 }

// compareUnits checks that a reply has the first of the available units, as many as it may, and returns them.
// After a suspect it has only the least, and passes over as many other suspects as it can spare.
func (ro *rollout) compareUnits(c *consumer, reply graphtest.Reply, rest []unit, least, n int, bound budget) (given []unit) {
	var rows []*row
	hasSuspect, spare := false, len(rest)-least
	// mayBeNext allows for ties, among which any suspects may have come first.
	mayBeNext := func(u unit) bool {
		ahead := filter(rest, func(other unit) bool { return c.rank(other, u) < 0 })
		passable := 0
		if hasSuspect {
			passable = len(filter(rest, func(other unit) bool { return c.isSuspect(other) && c.rank(other, u) <= 0 }))
		}
		if len(ahead) > max(0, min(passable, spare)) || slices.ContainsFunc(ahead, func(other unit) bool { return !c.isSuspect(other) }) {
			return false
		}
		return !hasSuspect || !c.isSuspect(u) || passable > spare
	}
	for ids := reply.Numbers("_id"); len(rows) < len(ids); {
		i := slices.IndexFunc(rest, func(u unit) bool { return u.rows[0].id == int(ids[len(rows)]) })
		if i < 0 || !mayBeNext(rest[i]) || len(given) >= least && (hasSuspect || c.isSuspect(rest[i])) {
			ro.t.Fatalf("%s got the rows %s, but %v is not next", c.name, reply["_id"], ids[len(rows)])
		}
		given, rows, hasSuspect = append(given, rest[i]), append(rows, ro.padded(rest[i].rows)...), hasSuspect || c.isSuspect(rest[i])
		rest = slices.Delete(rest, i, i+1)
	}
	mayStop := len(given) == n || len(rest) == 0 || hasSuspect && len(given) >= least || slices.ContainsFunc(rest, func(next unit) bool {
		return mayBeNext(next) && (bound.left(append(slices.Clone(given), next)...) < 0 || c.isSuspect(next) && len(given) >= least)
	})
	if len(given) == 0 || len(given) > n || len(given) > 1 && bound.left(given...) < 0 || !mayStop {
		ro.t.Fatalf("%s got the rows %s, and %d more units are available", c.name, reply["_id"], len(rest))
	}
	if ro.compareRows(reply, rows, append(ro.fields(), "_id")...); ro.length > 0 {
		ro.compareRows(reply, rows, "_mask")
	}
	return given
}

// lend takes note of the leases that came with some units, which are finished if there are none.
func (ro *rollout) lend(c *consumer, units []unit, leases []float64) {
	for _, u := range units {
		if c.lease == 0 {
			ro.finishPass(c, u)
			continue
		}
		l := loan{unit: u.id, lease: int(leases[0])}
		if l.lease < 1 || slices.ContainsFunc(c.loans, func(old loan) bool { return old.unit == l.unit && old.lease == l.lease }) {
			ro.t.Fatalf("%s got the lease %d for %d, which is not a new one", c.name, l.lease, u.id)
		}
		for _, r := range ro.padded(u.rows) {
			l.ids = append(l.ids, int(ro.value(r, "_id")[0]))
		}
		u.lease, u.out, u.due = l.lease, true, ro.now+c.lease
		c.loans, leases = append(c.loans, l), leases[len(c.judged(u)):]
	}
	if len(leases) > 0 {
		ro.t.Fatalf("%s got %d leases too many", c.name, len(leases))
	}
	ro.settle()
}

// newEnding returns an ack, a renewal or a release of some recent loans, and those with the ids that it has for each.
func (ro *rollout) newEnding(c *consumer) (w write, loans []loan) {
	var ids, leases []int
	wholeWindows := ro.length > 0 && ro.chance(2)
	for range 1 + ro.random.IntN(8) {
		l := c.loans[max(0, len(c.loans)-1-ro.random.IntN(pick(ro.random, 4, 12)))]
		if c.byGroup && slices.ContainsFunc(loans, func(other loan) bool { return other.unit == l.unit }) {
			continue
		}
		if ro.length > 0 && !wholeWindows {
			l.ids = l.ids[:1]
		}
		if loans, ids, leases = append(loans, l), append(ids, l.ids...), append(leases, l.lease); c.byGroup {
			leases = append(leases, slices.Repeat([]int{l.lease}, len(l.ids)-1)...)
		}
	}
	op := pick(ro.random, "ack", "ack", "ack", "renew", "release", "release")
	if w.request = (request{op: op, columns: map[string][]any{"_id": column(ids)}}); op == "ack" {
		w = ro.newWrite(op, ids)
	}
	if w.params, w.columns["_lease"] = (object{"consumer": c.name}), column(leases); op == "release" {
		w.params["failed"] = ro.chance(2)
	}
	if wholeWindows {
		w.window = ro.length
	}
	return w, loans
}

// endLoans acks, renews or releases some of what a consumer has been lent, whether or not it still has it.
func (ro *rollout) endLoans(c *consumer) {
	if len(c.loans) == 0 {
		return
	}
	if c.byGroup && ro.chance(4) {
		ro.endPartOfAGroup(c)
		return
	}
	w, loans := ro.newEnding(c)
	var units []unit
	var rows []*row // by id, with nil where it is not found
	var found []bool
	all := ro.units(c)
	for _, l := range loans {
		i := slices.IndexFunc(all, func(u unit) bool { return u.id == l.unit && u.lease == l.lease })
		these := make([]*row, len(l.ids))
		if i < 0 {
			ro.seen["stale lease"]++
		} else {
			these, units = ro.findAll(l.ids), append(units, all[i])
			all = slices.Delete(all, i, i+1) // one that repeats is found once
		}
		for _, r := range c.judged(unit{rows: these}) {
			found = append(found, r != nil)
		}
		rows = append(rows, these...)
	}
	ro.Match(ro.do(w.request), toJSON(object{"_found": found}))
	ro.apply(w, rows)
	ro.end(c, w.request, units)
}

func (ro *rollout) end(c *consumer, q request, units []unit) {
	var failed []unit
	for _, u := range units {
		switch ro.seen[q.op]++; q.op {
		case "ack":
			if !u.out {
				ro.seen["ack after expiry"]++
			}
			ro.finishPass(c, u)
		case "renew":
			u.out, u.due = true, ro.now+c.lease
		default:
			if u.out && q.params["failed"] == true { // a lease that has expired was counted then
				failed = append(failed, u)
			}
			u.out, u.lease = false, 0
		}
	}
	ro.fail(c, failed)
}

// endPartOfAGroup leaves one row of a leased group out.
func (ro *rollout) endPartOfAGroup(c *consumer) {
	for _, u := range filter(ro.leased(c), func(u unit) bool { return len(u.rows) > 1 }) {
		q := request{op: pick(ro.random, "ack", "renew", "release"), params: object{"consumer": c.name}, columns: map[string][]any{}}
		for _, r := range u.rows[1:] {
			q.columns["_id"], q.columns["_lease"] = append(q.columns["_id"], r.id), append(q.columns["_lease"], u.lease)
		}
		ro.refuse(q, fault.Invalid, "group")
		ro.seen["part of a group"]++
	}
}

// wait lets time pass for the table and the model.
func (ro *rollout) wait() {
	d := time.Duration(pick(ro.random, 1, 4, 5, 10, 11, 21)) * time.Second
	ro.note("%v pass", d)
	ro.clock.Advance(d)
	ro.pass(d)
}
