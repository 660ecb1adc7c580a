package devicetest

import (
	"fmt"
	"math"
	"math/big"
	"sort"

	"github.com/replayring/replayring/tensor"
)

// value is one element, as the models see it. They share no code with any device.
type value struct {
	dtype tensor.DType
	bits  uint64
}

var dtypes = []tensor.DType{
	tensor.Bool, tensor.Uint8, tensor.Int8, tensor.Uint16, tensor.Int16, tensor.Uint32, tensor.Int32,
	tensor.Uint64, tensor.Int64, tensor.Float16, tensor.BFloat16, tensor.Float32, tensor.Float64,
}

func width(dtype tensor.DType) int { return 8 * dtype.Size() }

func signed(dtype tensor.DType) bool {
	return dtype == tensor.Int8 || dtype == tensor.Int16 || dtype == tensor.Int32 || dtype == tensor.Int64
}

func boolean(b bool) value {
	if b {
		return value{tensor.Bool, 1}
	}
	return value{tensor.Bool, 0}
}

// wrapped returns the low bits of n.
func wrapped(dtype tensor.DType, n uint64) value { return value{dtype, n & (1<<width(dtype) - 1)} }

// integer returns an integer or a bool exactly.
func (v value) integer() *big.Int {
	if spare := 64 - width(v.dtype); signed(v.dtype) {
		return big.NewInt(int64(v.bits<<spare) >> spare)
	}
	return new(big.Int).SetUint64(v.bits)
}

// float returns a float exactly.
func (v value) float() float64 {
	switch v.dtype {
	case tensor.Float64:
		return math.Float64frombits(v.bits)
	case tensor.Float32:
		return float64(math.Float32frombits(uint32(v.bits)))
	}
	infinity, rest := halfInfinity(v.dtype), v.bits&0x7fff
	x := halfMagnitude(v.dtype, rest)
	if rest > infinity {
		return math.NaN()
	} else if rest == infinity {
		x = math.Inf(1)
	}
	if v.bits != rest {
		return -x
	}
	return x
}

func (v value) isNaN() bool { return v.dtype.IsFloat() && math.IsNaN(v.float()) }

func (v value) String() string {
	if v.dtype.IsFloat() {
		return fmt.Sprintf("%s %v (%#x)", v.dtype, v.float(), v.bits)
	}
	return fmt.Sprintf("%s %v", v.dtype, v.integer())
}

// rounded returns the float of dtype that is nearest to x, and the even one of two.
func rounded(dtype tensor.DType, x float64) value {
	switch {
	case dtype == tensor.Float64:
		return value{dtype, math.Float64bits(x)}
	case dtype == tensor.Float32:
		return value{dtype, uint64(math.Float32bits(float32(x)))}
	case math.IsNaN(x):
		return value{dtype, 0x7fff}
	}
	bits := sort.Search(int(halfInfinity(dtype)), func(bits int) bool {
		midway := (halfMagnitude(dtype, uint64(bits)) + halfMagnitude(dtype, uint64(bits+1))) / 2
		return math.Abs(x) < midway || (math.Abs(x) == midway && bits%2 == 0)
	})
	if math.Signbit(x) {
		bits |= 0x8000
	}
	return value{dtype, uint64(bits)}
}

func halfInfinity(dtype tensor.DType) uint64 {
	if dtype == tensor.Float16 {
		return 0x7c00
	}
	return 0x7f80
}

// halfMagnitude decodes a 16-bit float with no sign, as if its largest exponent were like any other.
func halfMagnitude(dtype tensor.DType, bits uint64) float64 {
	places, bias := 10, 15
	if dtype == tensor.BFloat16 {
		places, bias = 7, 127
	}
	exponent, fraction := int(bits>>places), bits%(1<<places)
	if exponent == 0 {
		return math.Ldexp(float64(fraction), 1-bias-places)
	}
	return math.Ldexp(float64(fraction+1<<places), exponent-bias-places)
}

// near reports whether got is within that many units in the last place of want. Any two NaNs are near.
// With 0 steps the bits must match, so -0 is not near 0.
func near(got, want value, steps float64) bool {
	if got.isNaN() || want.isNaN() {
		return got.isNaN() && want.isNaN()
	}
	if steps == 0 || !want.dtype.IsFloat() {
		return got == want
	}
	sign := uint64(1) << (width(want.dtype) - 1)
	a, b := got.bits&^sign, want.bits&^sign
	if got.bits&sign != want.bits&sign {
		return float64(a+b) <= steps
	}
	return float64(max(a, b)-min(a, b)) <= steps
}

// edges returns the values of dtype at which implementations go wrong.
func edges(dtype tensor.DType) []value {
	if dtype == tensor.Bool {
		return []value{boolean(false), boolean(true)}
	}
	top := uint64(1) << (width(dtype) - 1)
	var values []value
	if !dtype.IsFloat() {
		for _, n := range []uint64{0, 1, 2, 3, 100, top / 2, top - 1, top, top + 1} {
			values = append(values, wrapped(dtype, n), wrapped(dtype, -n))
		}
		return values
	}
	infinity, one := rounded(dtype, math.Inf(1)).bits, rounded(dtype, 1).bits
	leastNormal := infinity & -infinity
	for _, bits := range []uint64{
		0, 1, leastNormal - 1, leastNormal, one - 1, one, one + 1, infinity - 1, infinity, top - 1,
		rounded(dtype, 0.1).bits, rounded(dtype, 0.5).bits, rounded(dtype, 2).bits, rounded(dtype, 3).bits,
	} {
		values = append(values, value{dtype, bits}, value{dtype, top | bits})
	}
	return values
}

// anyValue draws from all of dtype's bit patterns.
func (r *rig) anyValue(dtype tensor.DType) value {
	if dtype == tensor.Bool {
		return boolean(r.random.IntN(2) == 0)
	}
	return wrapped(dtype, r.random.Uint64())
}

// plainValue draws any integer, or a float of everyday size.
func (r *rig) plainValue(dtype tensor.DType) value {
	if dtype.IsFloat() {
		return rounded(dtype, 3*r.random.NormFloat64())
	}
	return r.anyValue(dtype)
}
