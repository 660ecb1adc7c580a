package rows

import "github.com/replayring/replayring/buffer/internal/state"

// Eviction chooses the row that makes way in a full pool.
//
// To add one, write a file that registers it, and give its name a line in package schema.
type Eviction interface {
	// Choose returns the slot that the pool's next row takes, or None if that row is the one to go.
	// The priority is the row's, or 0 in a table that keeps none.
	Choose(priority float32) Slot
	// Check compares the eviction with its invariants.
	Check() error
}

// EvictionConfig is what an eviction is made from.
type EvictionConfig struct {
	State      *state.Set
	Pool       *Pool
	Priorities Priorities // of no use unless the schema says that the table keeps them
}

// Priorities is what an eviction may know of the rows' priorities.
type Priorities interface {
	// BySlot returns them for reading.
	BySlot() []float32
	// Watch makes each update invalidate its slots in d.
	Watch(d *state.Derived)
}

// evictions has a constructor for each eviction of a pool that the schema accepts.
var evictions = map[string]func(EvictionConfig) Eviction{}

// NewEviction declares the eviction with a name.
func NewEviction(name string, c EvictionConfig) Eviction { return evictions[name](c) }
