//go:build !purego

package rows

import "golang.org/x/sys/cpu"

// descend is descendPortably, and compares a rank with a whole node at once. It needs only SSE2, which every amd64 has.
//
//go:noescape
func descend(nodes []countNode, ranks, at []int32)

// hasFastDeposit reports whether PDEP takes a few cycles. Before Zen 3 it takes hundreds on AMD's processors,
// which are the only ones with BMI2 and without ERMS.
var hasFastDeposit = cpu.X86.HasBMI2 && cpu.X86.HasERMS

func findInBlocks(words []uint64, flip uint64, tallies []tally, below []int32, at []Slot) {
	if hasFastDeposit {
		findByDeposit(words, flip, tallies, below[:len(at)], at)
		return
	}
	findInBlocksPortably(words, flip, tallies, below, at)
}

// findByDeposit is findInBlocksPortably.
//
//go:noescape
func findByDeposit(words []uint64, flip uint64, tallies []tally, below []int32, at []int32)
