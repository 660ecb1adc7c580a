// Package fastmath has the powers that prioritized sampling takes for every row. Short tables make them
// several times as fast as package math, to a relative error of about 1e-12, far below a float32's.
// They are exact at powers of two.
package fastmath

import "math"

const (
	tableBits = 8
	tableSize = 1 << tableBits
)

// With p = 1 + i/tableSize, inverses[i] is 1/p and logs[i] is log2(p). powers[i] is 2^(i/tableSize).
var inverses, logs, powers = func() (inverses, logs, powers [tableSize]float64) {
	for i := range tableSize {
		step := float64(i) / tableSize
		inverses[i], logs[i], powers[i] = 1/(1+step), math.Log1p(step)/math.Ln2, math.Exp2(step)
	}
	return inverses, logs, powers
}()

// log2 returns the binary logarithm of x, which must be positive, finite and not subnormal.
func log2(x float64) float64 {
	bits := math.Float64bits(x)
	i := uint8(bits >> (52 - tableBits))
	// Write x as 2^e × p × (1+r), with p from the table and r below 1/256. Four terms of the series then give log2(1+r).
	r := float64(int64(bits&(1<<(52-tableBits)-1))) * 0x1p-52 * inverses[i]
	series := r*(1/math.Ln2-r*(0.5/math.Ln2)) + r*r*r*(1/(3*math.Ln2)-r*(0.25/math.Ln2))
	return float64(int64(bits>>52)-1023) + logs[i] + series
}

// exp2 replaces each x with 2^x, with x clamped to ±1000.
func exp2(values []float64) {
	for i, x := range values {
		if x < -1000 {
			x = -1000
		} else if x > 1000 {
			x = 1000
		}
		// Write x as steps/tableSize plus a small rest. The low bits of steps index the table, the high bits go straight
		// into the result's exponent, and three terms of the series for e^r cover the rest.
		const rounder = 0x1.8p52 // adding it leaves the nearest integer in the low bits
		rounded := float64(x*tableSize) + rounder
		steps := math.Float64bits(rounded)
		r := (x - (rounded-rounder)/tableSize) * math.Ln2
		scale := math.Float64frombits(math.Float64bits(powers[uint8(steps)]) + steps>>tableBits<<52)
		values[i] = scale + scale*(r+r*r*(0.5+r*(1./6)))
	}
}

// Pow sets into[i] to (x[i]/unit)^y, or to 0 where x[i] is 0. The unit and every other x[i] must be positive, finite and
// not subnormal. The slices must not overlap.
//
// Each step is a short loop of its own, so that the processor works on many values at once.
func Pow(into, x []float64, unit, y float64) {
	into = into[:len(x)]
	if unit == 1 && y == 1 {
		copy(into, x)
		return
	}
	logUnit := log2(unit)
	for i := range x {
		into[i] = y * (log2(x[i]) - logUnit)
	}
	exp2(into)
	for i := range x {
		if x[i] == 0 {
			into[i] = 0
		}
	}
}
