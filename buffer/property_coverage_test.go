package buffer_test

import (
	"slices"
	"testing"
)

// The property test fails if its trials have exercised too little. Each map counts the events of one trial.

func checkEvents(t *testing.T, trials []map[string]int) {
	events := []string{
		"window", "padding", "n-step", "future", "restart", "undone", "queue", "newest", "removal", "draw among holes", "since", "lost id", "separation",
		"stop after 3", "pad after 3", "cross after 3", // windows with a first, a middle and a last row
	}
	checkCounts(t, trials, events, 20)
	for _, f := range features { // each has only a share of the trials, and every new feature changes which
		checkCounts(t, trials, f.events, 10)
	}
}

func checkCounts(t *testing.T, trials []map[string]int, events []string, least int) {
	for _, event := range events {
		total := 0
		for _, seen := range trials {
			total += seen[event]
		}
		if total < least {
			t.Errorf("%s came up only %d times", event, total)
		}
	}
}

// checkMixing wants each feature in the same trials as each other one, and as each of some events.
func checkMixing(t *testing.T, features []feature, trials []map[string]int, events ...string) {
	var others []feature
	for _, event := range events {
		others = append(others, feature{events: []string{event}})
	}
	for _, f := range features {
		for _, other := range others {
			together := 0
			for _, seen := range trials {
				if f.isIn(seen) && other.isIn(seen) {
					together++
				}
			}
			if together < 3 && !f.rulesOut(other) && !other.rulesOut(f) {
				t.Errorf("only %d trials have any of %q with any of %q", together, f.events, other.events)
			}
		}
		others = append(others, f)
	}
}

func (f feature) isIn(seen map[string]int) bool {
	return slices.ContainsFunc(f.events, func(event string) bool { return seen[event] > 0 })
}

func (f feature) rulesOut(other feature) bool {
	return slices.ContainsFunc(f.without, func(event string) bool { return slices.Contains(other.events, event) })
}
