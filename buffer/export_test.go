package buffer

import "github.com/replayring/replayring/internal/inspect"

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
