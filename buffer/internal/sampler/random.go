package sampler

import (
	"math/bits"
	"math/rand/v2"
)

// Random is a sample's random numbers, which depend on its seed alone.
type Random struct{ pcg rand.PCG }

// Seed starts the numbers afresh.
func (r *Random) Seed(seed uint64) {
	const golden = 0x9e3779b97f4a7c15 // spreads neighbouring seeds over the whole state
	r.pcg.Seed(seed*golden, bits.RotateLeft64(seed*golden, 32)^golden)
}

// Below is even over 0 to n-1, to within n/2^64.
func (r *Random) Below(n int) int32 {
	high, _ := bits.Mul64(r.pcg.Uint64(), uint64(n))
	return int32(high)
}

func (r *Random) fillBelow(n int, values []int32) {
	for i := range values {
		values[i] = r.Below(n)
	}
}

// fraction is even over [0, 1).
func (r *Random) fraction() float64 { return float64(r.pcg.Uint64()>>11) * 0x1p-53 }
