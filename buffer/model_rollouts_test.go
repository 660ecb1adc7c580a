package buffer_test

import (
	"slices"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// rollout is a trial whose table also has ragged and late fields, consumers or groups. Its methods in the
// files model_*_test.go are the slow model of those, and never ask the table. Those in rollouts_*_test.go drive both.
type rollout struct {
	*trial
	axes      []*axis
	consumers []*consumer
	grouping

	now     time.Duration
	dropped map[string]int // rows, by reason
	balance int            // of the rate limit
	history []string       // the requests so far
}

// axis is a ring of steps. Rows keep their values and lengths among their extra fields.
type axis struct {
	name          string
	fields        []string
	capacity, max int
	total         int         // the steps ever appended
	before        map[int]int // that total when each id was appended
}

func (a *axis) length(r *row) int { return r.get("_length." + a.name) }

func (a *axis) sum(rows []*row) (steps int) {
	for _, r := range rows {
		steps += a.length(r)
	}
	return steps
}

func (a *axis) add(r *row) { a.before[r.id], a.total = a.total, a.total+a.length(r) }

// overrun reports whether an axis has no room for a stored row beside some new ones.
func (ro *rollout) overrun(r *row, rows []*row) bool {
	return slices.ContainsFunc(ro.axes, func(a *axis) bool { return a.total-a.before[r.id]+a.sum(rows) > a.capacity })
}

// displaced returns the stored rows that would make way for some new ones.
func (ro *rollout) displaced(rows []*row) []*row {
	return filter(ro.rows, func(r *row) bool {
		return !ro.isPool() && r.id < ro.next+len(rows)-ro.capacity || ro.overrun(r, rows)
	})
}

// neverFits reports whether a batch would overwrite a part of itself, or of a window that it completes.
func (ro *rollout) neverFits(rows []*row) bool {
	return len(rows)+max(ro.length, 1)-1 > ro.capacity || slices.ContainsFunc(ro.axes, func(a *axis) bool { return a.sum(rows) > a.capacity })
}

// isHeld reports whether an append must not overwrite a row, as one of some that would make way.
func (ro *rollout) isHeld(r *row, displaced []*row) bool {
	if ro.kind == "fifo" || slices.ContainsFunc(ro.holders(), func(c *consumer) bool { return ro.holds(c, r) }) {
		return true
	}
	g := ro.groupOf(r)
	if g == nil || !ro.isLive(g) {
		return false
	}
	return g.open || len(filter(ro.members(g), func(member *row) bool { return !slices.Contains(displaced, member) })) < ro.min
}

// held returns the rows that are in a batch's way.
func (ro *rollout) held(b batch) []*row {
	displaced := ro.displaced(ro.admitted(b))
	return filter(displaced, func(r *row) bool { return ro.isHeld(r, displaced) })
}

// admit returns the code with which a batch is refused, or "". An open group times out when its row is the oldest in the way.
func (ro *rollout) admit(b batch) fault.Code {
	if (ro.kind == "fifo" || ro.size > 0 || len(ro.holders()) > 0) && ro.neverFits(ro.admitted(b)) {
		ro.seen["batch never fits"]++
		return fault.Invalid
	}
	if b.whole {
		live := len(b.rows) / ro.size
		if len(ro.holders()) == 0 { // each ceases to be live before the next is opened
			live = 1
		}
		if code := ro.admitOpen(live, b.version); code != "" {
			return code
		}
	}
	for held := ro.held(b); len(held) > 0; held = ro.held(b) {
		g := ro.groupOf(held[0])
		if g == nil || !g.open {
			ro.seen["append held"]++
			if ro.overrun(held[0], b.rows) {
				ro.seen["held by an axis"]++
			}
			return fault.NotReady
		}
		g.open = false
		ro.settle()
		ro.seen["group in the way"]++
	}
	return ""
}

// store appends an admitted batch. It returns the ids, and how many rows went only because an axis was full.
func (ro *rollout) store(b batch) (ids []int, early int) {
	for i := 0; b.whole && i < len(b.rows); i += ro.size {
		g := ro.open(b.version)
		for _, r := range b.rows[i : i+ro.size] {
			r.extra["_group"] = []float64{float64(g.id)}
		}
	}
	before, admitted, first := slices.Clone(ro.rows), ro.admitted(b), ro.next
	for _, r := range b.rows {
		if !slices.Contains(admitted, r) {
			ids = append(ids, -1)
			if last := ro.newest(r.stream); last != nil && (last.id >= first || ro.isOpen(last)) {
				last.beforeGap = true
			}
			ro.seen["row refused"]++
			continue
		}
		r.id, ids = ro.next, append(ids, ro.next)
		if g := ro.groupOf(r); g != nil {
			if r.extra["_version"] = []float64{float64(g.version)}; len(g.among(before))+len(g.among(admitted)) == ro.size {
				g.open = false
				ro.seen["group filled"]++
			}
		}
		for _, a := range ro.axes {
			a.add(r)
		}
		ro.add(*r)
		ro.rows = filter(ro.rows, func(r *row) bool { return !ro.overrun(r, nil) })
	}
	early = len(filter(slices.Concat(before, admitted), func(r *row) bool { return ro.overrun(r, nil) && r.id >= ro.next-ro.capacity }))
	ro.settleAs("")
	return ids, early
}

// drop removes rows, and counts them unless there is no reason.
func (ro *rollout) drop(rows []*row, reason string) {
	for _, r := range rows {
		if r != nil && ro.find(r.id) != nil {
			ro.remove(r.id)
			ro.dropped[reason]++
		}
	}
}

// pass lets time go by. What falls due at one moment is one step.
func (ro *rollout) pass(d time.Duration) {
	for end := ro.now + d; ro.now < end; {
		next := end
		for _, g := range ro.groups {
			if g.open && ro.timeout > 0 {
				next = min(next, g.due)
			}
		}
		for _, c := range ro.consumers {
			for _, u := range ro.leased(c) {
				next = min(next, u.due)
			}
		}
		ro.now = next
		ro.timeOutGroups()
		for _, c := range ro.consumers {
			ro.expireLeases(c)
		}
	}
}

// startTimeAgain gives every lease and open group its whole time.
func (ro *rollout) startTimeAgain() {
	for _, g := range ro.groups {
		g.due = ro.now + ro.timeout
	}
	for _, c := range ro.consumers {
		for _, u := range ro.leased(c) {
			u.due = ro.now + c.lease
			ro.seen["lease outlasts its process"]++
		}
	}
}

func filter[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}
