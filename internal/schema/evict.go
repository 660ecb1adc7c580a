package schema

import (
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

// The values of "evict", which say what row makes way when a table is full.
const (
	Oldest    = "oldest"
	Random    = "random"
	Reservoir = "reservoir"
	Lowest    = "lowest"
)

var evictions = []string{Oldest, Random, Reservoir, Lowest}

// maxPoolRows leaves an int32 room for the list of a pool's ids, which is up to 7/4 of its capacity long.
const maxPoolRows = 1 << 30

// IsPool reports whether any row may make way, and not only the oldest. A pool's ids need not follow each other.
func (t *Table) IsPool() bool { return t.Evict != "" }

// HasPriorities reports whether the table keeps a _priority for each row.
func (t *Table) HasPriorities() bool { return t.Sampler.kind().priorities || t.Evict == Lowest }

// completeEviction leaves the default out, so that a ring's definition and exports suit every release.
func (t *Table) completeEviction() error {
	switch {
	case t.Evict == "" || t.Evict == Oldest:
		t.Evict = ""
	case !slices.Contains(evictions, t.Evict):
		return fault.Invalid.Errorf("evict is %.300q, want %s", t.Evict, fault.List(evictions, "or"))
	case t.Capacity > maxPoolRows:
		return fault.Invalid.Errorf("capacity is %d, and with evict %q it can be at most %d", t.Capacity, t.Evict, maxPoolRows)
	case t.Episodes != nil || t.Sequence != nil:
		return fault.Invalid.Errorf("evict %q takes no episodes or sequence: it would take rows out of the middle of an episode", t.Evict)
	case t.Frames != nil:
		return fault.Invalid.Errorf("evict %q takes no frames: they lie in a ring, so the oldest rows must go first", t.Evict)
	case t.Sampler.Consumes():
		return fault.Invalid.Errorf("evict %q takes no %s sampler: a queue evicts nothing, and its appends wait for room", t.Evict, t.Sampler.Kind)
	}
	return nil
}
