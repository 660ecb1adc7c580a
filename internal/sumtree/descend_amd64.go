//go:build !purego

package sumtree

import "golang.org/x/sys/cpu"

// descend is descendPortably, bit for bit, and also prefetches each chosen child from the level below.
func descend(nodes, below []node, points []float64, at []int32) {
	if !cpu.X86.HasAVX2 {
		descendPortably(nodes, points, at)
		return
	}
	for len(at) > 0 {
		done := descendByFours(nodes, below, points, at)
		end := min(done+4, len(at))
		descendPortably(nodes, points[done:end], at[done:end])
		points, at = points[end:], at[end:]
	}
}

// descendByFours moves four points at a time, and returns how many it has moved. It stops when fewer than four are left,
// or when one of them would reach a child without mass.
//
//go:noescape
func descendByFours(nodes, below []node, points []float64, at []int32) int
