//go:build !amd64 || purego || race

package host

const hasShuffle = false

func shuffleBlocks(_, _ *byte, _, _, _ int, _ *shuffle) { panic("host: this build has no shuffle") }
