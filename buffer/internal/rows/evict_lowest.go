package rows

import (
	"fmt"
	"math"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/schema"
)

func init() { evictions[schema.Lowest] = newLowest }

// lowest evicts the row with the lowest priority, and the oldest among equals. That may be the new row.
//
// It keeps a tournament tree over the slots, in which each node has the first of the rows below it to go.
type lowest struct {
	EvictionConfig
	levels [][]candidate // a node of the first is above some slots, and the last has one node
	tree   *state.Derived
}

// fanOut is how many children a node has.
const fanOut = 8

type candidate struct {
	priority float32
	slot     Slot
	id       ID
}

// nobody goes after every row, since priorities are finite.
var nobody = candidate{priority: float32(math.Inf(1)), slot: None}

func (c candidate) goesBefore(other candidate) bool {
	return c.priority < other.priority || c.priority == other.priority && c.id < other.id
}

func newLowest(c EvictionConfig) Eviction {
	e := &lowest{EvictionConfig: c}
	for nodes := c.Pool.capacity; nodes > 1 || len(e.levels) == 0; {
		level := len(e.levels)
		nodes, e.levels = (nodes+fanOut-1)/fanOut, append(e.levels, nil)
		state.HostMemory(c.State, nodes, func(memory []candidate) {
			Fill(memory, nobody)
			e.levels[level] = memory
		})
	}
	e.tree = state.NewDerived(c.State, e.update, e.rebuild)
	c.Pool.Watch(e.tree)
	c.Priorities.Watch(e.tree)
	return e
}

func (e *lowest) Choose(priority float32) Slot {
	e.tree.Refresh() // the rows before this one in its batch count too
	if first := e.levels[len(e.levels)-1][0]; priority >= first.priority {
		return first.slot
	}
	return None
}

// winner works out a node from its children.
func (e *lowest) winner(level, node int) candidate {
	best, from := nobody, node*fanOut
	if level > 0 {
		children := e.levels[level-1]
		for _, c := range children[from:min(from+fanOut, len(children))] {
			if c.goesBefore(best) {
				best = c
			}
		}
		return best
	}
	priorities := e.Priorities.BySlot()
	for slot := Slot(from); int(slot) < min(from+fanOut, len(priorities)); slot++ {
		if c := (candidate{priorities[slot], slot, e.Pool.ID(slot)}); c.goesBefore(best) && e.Pool.Has(slot) {
			best = c
		}
	}
	return best
}

// update climbs from each slot for as long as the nodes change.
func (e *lowest) update(slots []Slot) {
	for _, slot := range slots {
		for level, node := 0, int(slot)/fanOut; level < len(e.levels); level, node = level+1, node/fanOut {
			best := e.winner(level, node)
			if best == e.levels[level][node] {
				break
			}
			e.levels[level][node] = best
		}
	}
}

func (e *lowest) rebuild() {
	for level, nodes := range e.levels {
		for node := range nodes {
			nodes[node] = e.winner(level, node)
		}
	}
}

func (e *lowest) Check() error {
	for level, nodes := range e.levels {
		for node, c := range nodes {
			if want := e.winner(level, node); c != want {
				return fmt.Errorf("node %d of level %d would evict %+v, want %+v", node, level, c, want)
			}
		}
	}
	return nil
}
