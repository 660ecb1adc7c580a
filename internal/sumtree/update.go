package sumtree

import (
	"sync"

	"github.com/replayring/replayring/internal/parallel"
)

// A large update is split by where its slots lie, so that no two workers write one node, even if a slot repeats.
// The subtrees with branchLevels levels are dealt out in turn to lanes, and each worker takes some of the lanes.
const (
	branchLevels = 3
	lanes        = 64
	updateShare  = 2048 // slots that are worth a core
)

// Source knows what the masses should be.
type Source interface {
	// SetLeaves calls Set for each slot. Several calls may run at once, and then have no slot in common.
	SetLeaves(slots []int32)
}

// Update takes the masses of some slots from a source, and refreshes what lies above them.
func (t *Tree) Update(slots []int32, source Source) {
	workers := min(parallel.Workers(len(slots), updateShare), lanes)
	if workers == 1 || len(t.sums) <= branchLevels {
		source.SetLeaves(slots)
		t.Refresh(slots)
		return
	}
	updateBranches.Run(update{t, source, slots, workers}, workers, 1)
	t.refresh(slots, branchLevels, len(t.sums))
}

type update struct {
	tree    *Tree
	source  Source
	slots   []int32
	workers int
}

// picked is room for the slots that a worker handles together. It is pooled because a source makes it escape.
var picked = sync.Pool{New: func() any { return new([256]int32) }}

var updateBranches = parallel.NewLoop((*update).branches)

// branches updates the lanes of some of the workers.
func (u *update) branches(from, to int) {
	room := picked.Get().(*[256]int32)
	defer picked.Put(room)
	first, count := uint32(from*lanes/u.workers), uint32(to*lanes/u.workers-from*lanes/u.workers)
	for rest := u.slots; len(rest) > 0; {
		n := 0
		for ; n < len(room) && len(rest) > 0; rest = rest[1:] {
			room[n] = rest[0]
			if uint32(rest[0])>>(3*branchLevels)%lanes-first < count { // compiles to no branch
				n++
			}
		}
		u.source.SetLeaves(room[:n])
		u.tree.refresh(room[:n], 1, branchLevels)
	}
}

// Refresh recomputes what lies above the slots. It skips a slot of -1.
func (t *Tree) Refresh(slots []int32) { t.refresh(slots, 1, len(t.sums)) }

// refresh recomputes the entries above the slots, in the levels from one up to, but not including, another.
func (t *Tree) refresh(slots []int32, from, to int) {
	for level := from; level < to; level++ {
		children, parents := t.sums[level-1], t.sums[level]
		if len(children) <= len(slots) && to == len(t.sums) {
			rebuild(t.sums[level-1:], (*node).sum)
			break
		}
		shift, previous := 3*uint(level)&31, int32(-1)
		for _, slot := range slots {
			if i := slot >> shift; i != previous && i >= 0 {
				parents[i>>3][i&7], previous = children[i].sum(), i
			}
		}
	}
	if !t.keepLeast.Load() {
		return
	}
	for level := from; level < to; level++ {
		if len(t.least[level-1]) <= len(slots) && to == len(t.sums) {
			rebuild(t.least[level-1:], (*node).least)
			break
		}
		for _, slot := range slots {
			if i := slot >> (3 * level); i >= 0 {
				t.least[level][i>>3][i&7] = t.least[level-1][i].least()
			}
		}
	}
}
