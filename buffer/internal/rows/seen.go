package rows

import (
	"math/bits"

	"github.com/replayring/replayring/internal/device"
)

// Seen finds repeats among slots or ranks. It is an open-addressed hash set in scratch memory, at most half full.
type Seen []int32

// NewSeen returns an empty set with room for most values.
func NewSeen(work *device.Work, most int) (Seen, error) {
	set, err := device.Scratch[int32](work, 2<<bits.Len(uint(most)))
	Fill(set, -1)
	return set, err
}

// Add adds a value that is not negative, and reports whether it is new.
func (s Seen) Add(value int32) bool {
	mask := uint64(len(s) - 1)
	for i := uint64(value) * 0x9e3779b97f4a7c15 >> 31 & mask; s[i] != value; i = (i + 1) & mask {
		if s[i] < 0 {
			s[i] = value
			return true
		}
	}
	return false
}
