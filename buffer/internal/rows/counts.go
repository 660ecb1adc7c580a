package rows

// countTree has a count for each block of a bitmap, and finds the block of a rank in logarithmic time.
// It is a sum tree of integers, which are exact, so its nodes can hold running sums. That makes a step down one comparison.
type countTree struct {
	counts []int32
	levels [][]countNode // the first is above the blocks, and the last is one node
	total  int
}

// countNode is a cache line. It has, for each of its children, the sum of the counts under the earlier ones.
type countNode [16]int32

func newCountTree(blocks int) *countTree {
	t := &countTree{counts: make([]int32, blocks)}
	for nodes := blocks; nodes > 1 || len(t.levels) == 0; {
		nodes = (nodes + 15) / 16
		t.levels = append(t.levels, make([]countNode, nodes))
	}
	return t
}

func (t *countTree) set(block int32, count int) {
	change := int32(count) - t.counts[block]
	if change == 0 {
		return
	}
	t.counts[block], t.total = int32(count), t.total+int(change)
	for _, level := range t.levels {
		later := level[block>>4][block&15+1:]
		for i := range later {
			later[i] += change
		}
		block >>= 4
	}
}

// before returns the sum of the counts of the blocks below one.
func (t *countTree) before(block int32) (sum int) {
	for _, level := range t.levels {
		sum, block = sum+int(level[block>>4][block&15]), block>>4
	}
	return sum
}

// find gives the block of each rank, which must be below the total, and leaves in ranks what remains of it there.
// The whole batch descends one level at a time, so that its cache misses overlap.
func (t *countTree) find(ranks, blocks []int32) {
	clear(blocks)
	for level := len(t.levels) - 1; level >= 0; level-- {
		descend(t.levels[level], ranks[:len(blocks)], blocks)
	}
}

// descendPortably moves each rank from its node to the last child that starts at or before it, with no branch.
func descendPortably(nodes []countNode, ranks, at []int32) {
	for i, parent := range at {
		n, rank := &nodes[parent], ranks[i]
		child := 8 &^ ((rank - n[8]) >> 31)
		child += 4 &^ ((rank - n[(child+4)&15]) >> 31)
		child += 2 &^ ((rank - n[(child+2)&15]) >> 31)
		child += 1 &^ ((rank - n[(child+1)&15]) >> 31)
		at[i], ranks[i] = parent<<4+child, rank-n[child&15]
	}
}
