package elem

import "math"

// Float16 is an IEEE 754 binary16 number.
type Float16 uint16

// BFloat16 is the upper half of a float32.
type BFloat16 uint16

// ToFloat16 rounds x once, to nearest even. Overflow gives an infinity.
func ToFloat16(x float64) Float16 { return Float16(narrow(x, 10, 15)) }

// ToBFloat16 rounds x once, to nearest even. Overflow gives an infinity.
func ToBFloat16(x float64) BFloat16 { return BFloat16(narrow(x, 7, 127)) }

// Float32 returns h exactly.
func (h BFloat16) Float32() float32 { return math.Float32frombits(uint32(h) << 16) }

// Float32 returns h exactly.
func (h Float16) Float32() float32 {
	sign, rest := uint32(h&0x8000)<<16, uint32(h&0x7fff)<<13
	if h&0x7c00 == 0x7c00 {
		return math.Float32frombits(sign | 0x7f800000 | rest)
	}
	// The product moves the exponent's bias from 15 to 127, and normalises subnormals.
	return math.Float32frombits(sign | math.Float32bits(math.Float32frombits(rest)*0x1p112))
}

// narrow encodes x as a 16-bit float with the given number of fraction bits and exponent bias.
func narrow(x float64, fraction, bias int) uint16 {
	sign := uint16(math.Float64bits(x)>>48) & 0x8000
	infinity := (2*bias + 1) << fraction
	if math.IsNaN(x) {
		return uint16(infinity | 1<<(fraction-1))
	}
	exponent := max(int(math.Float64bits(x)>>52&0x7ff)-1023, 1-bias)
	if exponent > bias {
		return sign | uint16(infinity)
	}
	// The significand keeps its leading one, which is added into the exponent field, hence the -1 below. If rounding
	// carries, the exponent goes up by itself, as far as infinity. A subnormal has no leading one, and gets the field 0.
	scale := math.Float64frombits(uint64(1023+fraction-exponent) << 52)
	significand := int(math.RoundToEven(math.Abs(x) * scale))
	return sign | uint16((exponent+bias-1)<<fraction+significand)
}
