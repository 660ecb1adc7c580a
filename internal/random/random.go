// Package random gives a sample its random numbers. Each depends only on the seed and on its place in the sequence,
// so any core or GPU thread can compute it alone. They are SplitMix64's.
package random

import "math/bits"

const golden = 0x9e3779b97f4a7c15

// Key stands for a sequence of numbers.
type Key uint64

// New returns the sequence of a seed. Neighbouring seeds have unrelated sequences.
func New(seed uint64) Key { return Key(mix(seed + golden)) }

// Number returns number i of the sequence, counting from 0.
func (k Key) Number(i int) uint64 { return mix(uint64(k) + uint64(i+1)*golden) }

// Below makes number i even over 0 to n-1, to within n/2^64.
func (k Key) Below(i, n int) int32 {
	high, _ := bits.Mul64(k.Number(i), uint64(n))
	return int32(high)
}

// Below64 is Below for any n.
func (k Key) Below64(i int, n uint64) uint64 {
	high, _ := bits.Mul64(k.Number(i), n)
	return high
}

// Fraction makes number i even over [0, 1).
func (k Key) Fraction(i int) float64 { return float64(int64(k.Number(i)>>11)) * 0x1p-53 }

// Skip returns the sequence that begins with number n of this one.
func (k Key) Skip(n int) Key { return k + Key(n)*golden }

func mix(z uint64) uint64 {
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}
