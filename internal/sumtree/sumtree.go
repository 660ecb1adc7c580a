// Package sumtree finds slots in proportion to their mass.
//
// A node has eight children, which fill one cache line. Sums are always recomputed from the children,
// so they never drift, and the tree is a function of its leaves alone, whatever happened before.
package sumtree

import (
	"math"
	"sync"
	"sync/atomic"
	"unsafe"
)

type node [8]float64

// Tree holds a mass for each slot. Set, Refresh, Update, Rebuild and Clear need exclusive access;
// the rest may run side by side.
type Tree struct {
	sums [][]node // sums[0] holds the leaves, and the last level is one node
	// least has the least positive leaf under each entry of sums. It is kept from the first call of Least.
	least     [][]node
	keepLeast atomic.Bool
	buildOnce sync.Once
}

// Floats returns the length of the memory that a tree of n slots needs.
func Floats(n int) int {
	total := 0
	for level, nodes := range levelSizes(n) {
		total += 8 * nodes * min(level+1, 2)
	}
	return total
}

func levelSizes(n int) []int {
	sizes := []int{(n + 7) / 8}
	for n = sizes[0]; n > 1; sizes = append(sizes, n) {
		n = (n + 7) / 8
	}
	return sizes
}

// New returns a tree of n empty slots in zeroed memory of length Floats(n).
func New(n int, memory []float64) *Tree {
	take := func(nodes int) []node {
		level := unsafe.Slice((*node)(memory), nodes)
		memory = memory[8*nodes:]
		return level
	}
	t, sizes := &Tree{}, levelSizes(n)
	for _, nodes := range sizes {
		t.sums = append(t.sums, take(nodes))
	}
	t.least = [][]node{t.sums[0]}
	for _, nodes := range sizes[1:] {
		t.least = append(t.least, take(nodes))
	}
	return t
}

// Mass returns the mass of a slot.
func (t *Tree) Mass(slot int32) float64 { return t.sums[0][slot>>3][slot&7] }

// Set changes the mass of a slot, which must be finite and not negative. Refresh must follow.
func (t *Tree) Set(slot int32, mass float64) { t.sums[0][slot>>3][slot&7] = mass }

// Total returns the sum of all masses.
func (t *Tree) Total() float64 { return t.sums[len(t.sums)-1][0].sum() }

// Least returns the least positive mass, or 0 if there is none. The first call visits every slot.
func (t *Tree) Least() float64 {
	t.buildOnce.Do(func() {
		rebuild(t.least, (*node).least)
		t.keepLeast.Store(true)
	})
	return t.least[len(t.least)-1][0].least()
}

// Rebuild recomputes everything above the leaves.
func (t *Tree) Rebuild() {
	rebuild(t.sums, (*node).sum)
	if t.keepLeast.Load() {
		rebuild(t.least, (*node).least)
	}
}

// Clear sets every mass to 0.
func (t *Tree) Clear() {
	clear(t.sums[0])
	t.Rebuild()
}

func rebuild(levels [][]node, fold func(*node) float64) {
	for level := 1; level < len(levels); level++ {
		for i := range levels[level-1] {
			levels[level][i>>3][i&7] = fold(&levels[level-1][i])
		}
	}
}

func (n *node) sum() float64 { return (n[0] + n[1] + (n[2] + n[3])) + (n[4] + n[5] + (n[6] + n[7])) }

// least relies on floats that are not negative ordering as their bits do; subtracting one puts 0 last.
func (n *node) least() float64 {
	least := uint64(math.MaxUint64)
	for _, mass := range n {
		least = min(least, math.Float64bits(mass)-1)
	}
	return math.Float64frombits(least + 1)
}
