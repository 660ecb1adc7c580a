package buffer_test

import (
	"slices"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// grouping is the model of a table's groups. Its size is 0 if it has none.
type grouping struct {
	size, min, maxOpen int
	timeout            time.Duration

	groups                       []*group // those in the table
	opened, below, droppedGroups int
}

type group struct {
	id, version int
	open        bool
	spent       bool // as the last op ended
	due         time.Duration
}

func (ro *rollout) group(id int) *group {
	if i := slices.IndexFunc(ro.groups, func(g *group) bool { return g.id == id }); i >= 0 {
		return ro.groups[i]
	}
	return nil
}

func (ro *rollout) groupOf(r *row) *group {
	if ro.size == 0 {
		return nil
	}
	return ro.group(r.get("_group"))
}

func (g *group) among(rows []*row) []*row {
	return filter(rows, func(r *row) bool { return r.get("_group") == g.id })
}

func (ro *rollout) members(g *group) []*row { return g.among(ro.rows) }

func (ro *rollout) isLive(g *group) bool {
	return g.open || slices.ContainsFunc(ro.holders(), func(c *consumer) bool {
		return slices.ContainsFunc(ro.members(g), func(r *row) bool { return ro.holds(c, r) })
	})
}

// admitOpen returns the code with which the opening of n groups is refused, or "".
func (ro *rollout) admitOpen(n, version int) fault.Code {
	switch {
	case ro.maxOpen > 0 && n > ro.maxOpen:
		return fault.Invalid
	case version < ro.below:
		ro.seen["stale open"]++
		return fault.Aborted
	case ro.maxOpen > 0 && len(filter(ro.groups, ro.isLive))+n > ro.maxOpen:
		ro.seen["open held"]++
		return fault.NotReady
	}
	return ""
}

func (ro *rollout) open(version int) *group {
	g := &group{id: ro.opened, version: version, open: true, due: ro.now + ro.timeout}
	ro.groups, ro.opened = append(ro.groups, g), ro.opened+1
	return g
}

// admitted returns the rows of a batch that their groups have room for.
func (ro *rollout) admitted(b batch) (rows []*row) {
	if ro.size == 0 || b.whole {
		return b.rows
	}
	for _, r := range b.rows {
		if g := ro.groupOf(r); g != nil && g.open && len(ro.members(g))+len(g.among(rows)) < ro.size {
			rows = append(rows, r)
		}
	}
	return rows
}

// dropGroup removes a group and its rows. Without a reason, the ring has overwritten it.
func (ro *rollout) dropGroup(g *group, reason string) {
	if g.spent {
		ro.seen["spent group goes"]++
	} else if reason != "" {
		ro.droppedGroups++
	}
	if g.spent && reason != "removed" {
		reason = ""
	}
	ro.drop(ro.members(g), reason)
	ro.groups = filter(ro.groups, func(other *group) bool { return other != g })
}

// settle ends an op: it drops the sealed groups that have too few rows, and notes which are spent.
func (ro *rollout) settle() { ro.settleAs("incomplete") }

func (ro *rollout) settleAs(reason string) {
	for _, g := range ro.groups {
		if !g.open && len(ro.members(g)) < ro.min {
			ro.dropGroup(g, reason)
			ro.seen["group falls short"]++
		}
		g.spent = len(ro.holders()) > 0 && !ro.isLive(g)
	}
}

func (ro *rollout) timeOutGroups() {
	for _, g := range ro.groups {
		if g.open && ro.timeout > 0 && g.due <= ro.now {
			g.open = false
			ro.seen[map[bool]string{true: "sealed at its timeout", false: "dropped at its timeout"}[len(ro.members(g)) >= ro.min]]++
		}
	}
	ro.settle()
}
