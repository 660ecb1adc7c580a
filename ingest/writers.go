package ingest

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
)

// maxWriters bounds the writers that one partition remembers.
const maxWriters = 4096

// writerID is a hash of a writer's name, so that long names cost no more memory.
type writerID uint64

func writerOf(name []byte) writerID {
	sum := sha256.Sum256(name)
	return writerID(binary.LittleEndian.Uint64(sum[:]))
}

// lastSeq is a writer's highest seq, and the offset at which it came.
type lastSeq struct{ seq, offset int64 }

// writers holds the last seq of each writer to a partition, by which repeated records are dropped.
type writers map[writerID]lastSeq

// byRecency returns the writers, most recent first.
func (w writers) byRecency() []writerID {
	return slices.SortedFunc(maps.Keys(w), func(a, b writerID) int { return cmp.Compare(w[b].offset, w[a].offset) })
}

// trim forgets the longest idle writers once there are too many, and returns them.
// It frees an eighth at a time, so that the sort is rare.
func (w writers) trim() []writerID {
	if len(w) <= maxWriters {
		return nil
	}
	idle := w.byRecency()[maxWriters-maxWriters/8:]
	for _, id := range idle {
		delete(w, id)
	}
	return idle
}
