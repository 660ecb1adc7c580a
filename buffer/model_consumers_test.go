package buffer_test

import (
	"cmp"
	"slices"
	"time"
)

// consumer is the model of one consumer.
type consumer struct {
	name, order              string
	needs                    []string
	passes, attempts, stride int
	lease                    time.Duration
	hold, byGroup            bool

	progress          map[int]*progress // by a unit's id
	finished, expired int
	loans             []loan // every lease that it has been given
}

// progress is how far a consumer has come with one unit.
type progress struct {
	passes, failures int
	lease            int  // 0 unless its holder can still ack
	out              bool // whether that lease is running
	due              time.Duration
}

// unit is what a consumer counts in: a row, a window or a group.
type unit struct {
	id   int // of the group, or of the first row
	rows []*row
	*progress
}

func (c *consumer) unit(id int, rows []*row) unit {
	if c.progress[id] == nil {
		c.progress[id] = new(progress)
	}
	return unit{id, rows, c.progress[id]}
}

// isDone reports whether a consumer has finished a unit, or skips it.
func (c *consumer) isDone(id int) bool {
	u := c.unit(id, nil)
	return u.passes == c.passes || c.lease > 0 && u.failures >= c.attempts
}

// judged returns the rows of a unit that decide whether it has its needs, what its priority is, and that go when it has failed.
func (c *consumer) judged(u unit) []*row {
	if c.byGroup {
		return u.rows
	}
	return u.rows[:1]
}

// rank orders units by which comes first. It is 0 where the choice is random.
func (c *consumer) rank(a, b unit) int {
	priority := func(u unit) float64 {
		return slices.MaxFunc(c.judged(u), func(a, b *row) int { return cmp.Compare(a.priority, b.priority) }).priority
	}
	return cmp.Or(a.passes-b.passes, map[string]int{
		"oldest": a.id - b.id, "newest": b.id - a.id, "priority": cmp.Or(cmp.Compare(priority(b), priority(a)), a.id-b.id),
	}[c.order])
}

func (ro *rollout) holders() []*consumer {
	return filter(ro.consumers, func(c *consumer) bool { return c.hold })
}

// holds reports whether a row is in a unit that a consumer has not finished. Rows go oldest first, so a window's first row stands for it.
func (ro *rollout) holds(c *consumer, r *row) bool {
	if c.byGroup {
		return !c.isDone(r.get("_group"))
	}
	return ro.window(r, c.stride) != nil && !c.isDone(r.id)
}

// units returns all of a consumer's that are in the table, finished or not.
func (ro *rollout) units(c *consumer) (units []unit) {
	for _, g := range ro.groups {
		if c.byGroup && !g.open {
			units = append(units, c.unit(g.id, ro.members(g)))
		}
	}
	for _, r := range ro.rows {
		if window := ro.window(r, c.stride); !c.byGroup && window != nil {
			units = append(units, c.unit(r.id, window))
		}
	}
	return units
}

func (ro *rollout) leased(c *consumer) []unit {
	return filter(ro.units(c), func(u unit) bool { return u.out })
}

// available returns the units that a consume could get, with the first to come first.
func (ro *rollout) available(c *consumer) []unit {
	units := filter(ro.units(c), func(u unit) bool {
		return !u.out && !c.isDone(u.id) && !slices.ContainsFunc(c.judged(u), func(r *row) bool { return !r.has(c.needs) })
	})
	slices.SortStableFunc(units, c.rank)
	return units
}

func (ro *rollout) finishPass(c *consumer, u unit) {
	if *u.progress = (progress{passes: u.passes + 1}); u.passes == c.passes {
		c.finished++
	}
	if u.passes > 1 {
		ro.seen["later pass"]++
	}
}

// fail ends the running leases of some units as failed attempts, in one step.
func (ro *rollout) fail(c *consumer, units []unit) {
	for _, u := range units {
		switch u.out, u.failures = false, u.failures+1; {
		case u.failures < c.attempts:
		case c.hold:
			ro.drop(c.judged(u), "attempts")
			ro.seen["out of attempts"]++
		default:
			ro.seen["skipped"]++
		}
	}
	ro.settle()
}

func (ro *rollout) expireLeases(c *consumer) {
	due := filter(ro.leased(c), func(u unit) bool { return u.due <= ro.now })
	c.expired += len(due)
	ro.seen["lease expired"] += len(due)
	ro.fail(c, due)
}

// voidLeases ends every lease at no cost.
func (ro *rollout) voidLeases() {
	for _, c := range ro.consumers {
		for _, u := range ro.units(c) {
			if u.out {
				ro.seen["lease void"]++
			}
			u.lease, u.out = 0, false
		}
	}
}
