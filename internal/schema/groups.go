package schema

import "github.com/replayring/replayring/internal/fault"

// Groups makes each row a member of a group, such as the completions of one prompt.
type Groups struct {
	Size    int      `json:"size"`
	Min     *int     `json:"min"`
	Timeout Duration `json:"timeout,omitzero"`
	MaxOpen *int     `json:"max_open,omitzero"`
}

const (
	// maxGrouped bounds the rows and the open groups, so that an int32 can number every group that a table may have.
	maxGrouped = 1 << 29
	// leastOpen is the room for open groups in a small table with no max_open.
	leastOpen = 1 << 16
)

// MostOpen returns how many groups can be open at once.
func (t *Table) MostOpen() int {
	if t.Groups.MaxOpen != nil {
		return *t.Groups.MaxOpen
	}
	return max(leastOpen, t.Capacity)
}

func (t *Table) completeGroups() error {
	g := t.Groups
	if g == nil {
		return nil
	}
	switch fill(&g.Min, g.Size); {
	case g.Size == 0:
		return fault.Invalid.Errorf(`groups: "size" is missing or 0; set it to the rows of a full group`)
	case g.Size < 1 || g.Size > t.Capacity:
		return fault.Invalid.Errorf("groups.size is %d, want 1 to the capacity, %d", g.Size, t.Capacity)
	case *g.Min < 1 || *g.Min > g.Size:
		return fault.Invalid.Errorf("groups.min is %d, want 1 to the size, %d", *g.Min, g.Size)
	case g.MaxOpen != nil && (*g.MaxOpen < 1 || *g.MaxOpen > maxGrouped):
		return fault.Invalid.Errorf("groups.max_open is %d, want 1 to %d; leave it out for no bound", *g.MaxOpen, maxGrouped)
	case t.Capacity > maxGrouped:
		return fault.Invalid.Errorf("capacity is %d, and with groups it can be at most %d", t.Capacity, maxGrouped)
	case t.IsPool():
		return fault.Invalid.Errorf("evict %q takes no groups: it would take rows out of the middle of a group", t.Evict)
	case t.Sampler.Consumes():
		return fault.Invalid.Errorf(`a fifo queue takes no groups; use a consumer with "by": "group" on a uniform table`)
	case t.Sequence != nil:
		return fault.Invalid.Errorf("a sequence table takes no groups: a window could lie in several")
	}
	return nil
}
