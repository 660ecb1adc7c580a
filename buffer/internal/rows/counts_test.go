package rows

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestACountTreeFindsTheBlockOfEveryRank(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, size := range []int{1, 15, 16, 17, 256, 700, 5000} {
		tree, counts := newCountTree(size), make([]int, size)
		for range 2 * size {
			block := random.IntN(size)
			counts[block] = max(0, random.IntN(8)-3)
			tree.set(int32(block), counts[block])
		}
		var ranks, wantBlocks, wantRests []int32
		for block, count := range counts {
			if before := tree.before(int32(block)); before != len(ranks) {
				t.Fatalf("of %d blocks, those before %d count %d, want %d", size, block, before, len(ranks))
			}
			for rest := range int32(count) {
				ranks, wantBlocks, wantRests = append(ranks, int32(len(ranks))), append(wantBlocks, int32(block)), append(wantRests, rest)
			}
		}
		portable := func(ranks, blocks []int32) {
			for _, level := range slices.Backward(tree.levels) {
				descendPortably(level, ranks, blocks)
			}
		}
		for _, find := range []func(ranks, blocks []int32){tree.find, portable} {
			rests, blocks := slices.Clone(ranks), make([]int32, len(ranks))
			if find(rests, blocks); tree.total != len(ranks) || !slices.Equal(blocks, wantBlocks) || !slices.Equal(rests, wantRests) {
				t.Fatalf("of %d blocks, the ranks are in %v at %v, want %v at %v", size, blocks, rests, wantBlocks, wantRests)
			}
		}
	}
}
