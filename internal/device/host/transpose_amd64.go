//go:build !purego && !race

package host

import "golang.org/x/sys/cpu"

var hasShuffle = cpu.X86.HasSSSE3

// shuffleBlocks makes one vector of each of n blocks, which is 1 or more. The steps are the bytes from one block to the next.
//
//go:noescape
func shuffleBlocks(out, in *byte, outStep, inStep, n int, s *shuffle)
