package buffer

import (
	"slices"

	"github.com/replayring/replayring/internal/inspect"
)

// SwitchFollowing returns a function that turns a table's following of episodes on and off, between transactions.
func SwitchFollowing(table inspect.Table) func(on bool) {
	t := table.(inspector).Table
	follower := t.follower
	return func(on bool) {
		if t.follower = nil; on {
			t.follower = follower
		}
	}
}

// CopyInSteps makes a copy take so many rows at a time, and leave so many bytes for its last step, until reset is called.
func CopyInSteps(rows, rest int) (reset func()) {
	wasRows, wasRest := mostStepRows, restBytes
	mostStepRows, restBytes = rows, rest
	return func() { mostStepRows, restBytes = wasRows, wasRest }
}

// HoldsWriters reports whether a change of the table would wait for a copy to go on.
func HoldsWriters(table inspect.Table) bool {
	t := table.(inspector).Table
	return t.frozen.Load() != nil || slices.ContainsFunc(t.copies, func(c *copying) bool { return c.pace.charge(1) != nil })
}
