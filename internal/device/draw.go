package device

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
