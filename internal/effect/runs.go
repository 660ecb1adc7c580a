package effect

import (
	"iter"
	"math"
)

// Runs cuts slots into runs, and yields the first slot and the length of each. A run counts up by one, or repeats a negative slot.
func Runs(slots []int32) iter.Seq2[int32, int] {
	return func(yield func(int32, int) bool) {
		for slots := slots; len(slots) > 0; {
			first, step, n := slots[0], int32(1), 1
			if first < 0 {
				step = 0
			}
			for last := first; n < len(slots) && last < math.MaxInt32 && slots[n] == last+step; n++ {
				last += step
			}
			if !yield(first, n) {
				return
			}
			slots = slots[n:]
		}
	}
}

// CountRuns returns how many runs some slots make, or 0 if that is more than most.
func CountRuns(slots []int32, most int) (runs int) {
	for range Runs(slots) {
		if runs++; runs > most {
			return 0
		}
	}
	return runs
}
