//go:build !amd64 || purego

package rows

func descend(nodes []countNode, ranks, at []int32) { descendPortably(nodes, ranks, at) }

func findInBlocks(words []uint64, flip uint64, tallies []tally, below []int32, at []Slot) {
	findInBlocksPortably(words, flip, tallies, below, at)
}
