//go:build unix

package api

import (
	"math"
	"syscall"
)

// descriptorLimit returns how many descriptors the process may have open. That can change while it runs.
func descriptorLimit() int {
	limit := syscall.Rlimit{Cur: math.MaxInt32}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // fails only for a bad argument
	return int(min(limit.Cur, math.MaxInt32))
}
