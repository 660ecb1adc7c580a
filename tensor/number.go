package tensor

import (
	"bytes"
	"cmp"
	"math"
	"strconv"
)

// fromNumber returns the bits of a valid JSON number in this dtype, and whether it fits.
func (d DType) fromNumber(text []byte) (uint64, bool) {
	if !d.IsFloat() {
		n, whole := parseInteger(text)
		word, fits := d.fromInteger(n)
		return word, whole && fits
	}
	width := 64
	if d == Float32 {
		width = 32
	}
	x, err := strconv.ParseFloat(string(text), width)
	if err != nil {
		return 0, false
	}
	if d.Size() == 2 {
		x = d.breakTie(x, text)
	}
	return d.fromFloat(x)
}

// breakTie keeps a 16-bit float from being rounded twice. x is the float64 nearest to text. If x lies exactly halfway
// between two values of d, the text itself may be slightly above or below, so x moves one step towards it.
func (d DType) breakTie(x float64, text []byte) float64 {
	if x == 0 || math.Float64bits(x)<<32 != 0 { // a tie has few significant bits
		return x
	}
	inward, outward := math.Nextafter(x, 0), math.Nextafter(x, math.Copysign(math.Inf(1), x))
	low, _ := d.fromFloat(inward)
	high, _ := d.fromFloat(outward)
	if low == high {
		return x
	}
	const allDigits = 120 // enough to print any tie exactly: the smallest of bfloat16 has 94
	switch parseDecimal(text).compareMagnitude(parseDecimal(strconv.AppendFloat(nil, x, 'e', allDigits, 64))) {
	case -1:
		return inward
	case 1:
		return outward
	}
	return x
}

// parseInteger reads a valid JSON number exactly. It reports false for a fraction, or above 64 bits.
func parseInteger(text []byte) (integer, bool) {
	digits, negative := bytes.CutPrefix(text, []byte("-"))
	var magnitude uint64
	for i, c := range digits {
		if c < '0' || c > '9' || i == 19 {
			return parseDecimal(text).integer()
		}
		magnitude = magnitude*10 + uint64(c-'0')
	}
	return integer{negative, magnitude}, true
}

// decimal is the exact number 0.digits × 10^point. The digits neither start nor end with a zero.
type decimal struct {
	negative bool
	digits   []byte
	point    int64
}

func parseDecimal(text []byte) decimal {
	text, negative := bytes.CutPrefix(text, []byte("-"))
	var exponent int64
	if e := bytes.IndexAny(text, "eE"); e >= 0 {
		// On overflow ParseInt returns the nearest bound, which is just as far outside every dtype's range.
		exponent, _ = strconv.ParseInt(string(text[e+1:]), 10, 48)
		text = text[:e]
	}
	digits, fraction, _ := bytes.Cut(text, []byte("."))
	if fraction = bytes.TrimRight(fraction, "0"); len(fraction) > 0 {
		digits = append(digits[:len(digits):len(digits)], fraction...)
	}
	digits = bytes.TrimLeft(digits, "0")
	return decimal{negative, bytes.TrimRight(digits, "0"), exponent + int64(len(digits)-len(fraction))}
}

func (d decimal) integer() (integer, bool) {
	if len(d.digits) == 0 {
		return integer{}, true
	}
	if d.point < int64(len(d.digits)) || d.point > 20 {
		return integer{}, false
	}
	padded := []byte("00000000000000000000")[:d.point]
	copy(padded, d.digits)
	magnitude, err := strconv.ParseUint(string(padded), 10, 64)
	return integer{d.negative, magnitude}, err == nil
}

// compareMagnitude orders two numbers that are not zero.
func (d decimal) compareMagnitude(other decimal) int {
	return cmp.Or(cmp.Compare(d.point, other.point), bytes.Compare(d.digits, other.digits))
}
