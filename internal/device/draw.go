package device

import (
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/tensor"
)

// Draw describes a uniform draw with replacement, for [Stream.Draw]. Its size does not depend on how many rows are drawn.
type Draw struct {
	Rows int
	Key  random.Key
	// Count rows, at least one, can be drawn. The first lies in slot First, and has the id FirstID.
	// The others follow it in both, but slots wrap round at Capacity.
	Count, First, Capacity int
	FirstID                int64

	IDs     Span     // gets an int64 for each row, unless it is empty
	Columns []Column // are gathered. One whose Slots and Extents are nil takes the rows that are drawn
	Transitions
}

// Rank returns which of the Count rows is the one numbered i in the batch.
func (d *Draw) Rank(i int) int { return int(d.Key.Below(i, d.Count)) }

// Transitions makes each drawn row the first step of an n-step transition, unless Steps is 0.
type Transitions struct {
	Steps int // the most that a transition has, up to MaxSteps
	Gamma float64
	// Links has an int32 for each slot: the slot of the next step, or else NoStep or Terminal.
	Links Span

	Lasts []Column // take each transition's last step. Their Slots are nil
	// Rewards, unless its Width is 0, gets the sums that [Stream.Discount] would give. Its Slots are nil.
	Rewards     Column
	RewardDType tensor.DType
	// Discounts, unless it is empty, gets a float32 for each transition: DiscountOf its steps, or 0 if the last is Terminal.
	Discounts Span
}

// The links of a row that has no next step.
const (
	NoStep   = -1
	Terminal = -2 // the row terminates its episode
)

// MaxSteps keeps a Draw short: a GPU follows links one at a time, and nothing can stop a kernel that has started.
const MaxSteps = 64

// DiscountOf returns gamma to the power of some steps. It works by squaring, so every device gives the same bits.
func DiscountOf(gamma float64, steps int) float32 {
	power := 1.0
	for ; steps > 0; steps >>= 1 {
		if steps&1 != 0 {
			power *= gamma
		}
		gamma *= gamma
	}
	return float32(power)
}
