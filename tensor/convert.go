package tensor

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// integer holds any int64 or uint64 exactly, as a sign and a magnitude.
type integer struct {
	negative  bool
	magnitude uint64
}

// bounds holds the magnitudes of the least and the greatest value of each dtype that is not a float.
var bounds = [...]struct{ below, above uint64 }{
	Bool:   {0, 1},
	Uint8:  {0, math.MaxUint8},
	Int8:   {-math.MinInt8, math.MaxInt8},
	Uint16: {0, math.MaxUint16},
	Int16:  {-math.MinInt16, math.MaxInt16},
	Uint32: {0, math.MaxUint32},
	Int32:  {-math.MinInt32, math.MaxInt32},
	Uint64: {0, math.MaxUint64},
	Int64:  {-math.MinInt64, math.MaxInt64},
}

// domain describes the dtype's values, for errors.
func (d DType) domain() string {
	switch d {
	case Bool:
		return "bool (true, false, 0 or 1)"
	case Float16:
		return "float16 (at most 65504 in magnitude)"
	case BFloat16, Float32:
		return d.String() + " (at most about 3.4e38 in magnitude)"
	case Float64:
		return "float64 (at most about 1.8e308 in magnitude)"
	}
	return fmt.Sprintf("%s (an integer from %d to %d)", d, -int64(bounds[d].below), bounds[d].above)
}

// fromInteger returns n's bits in this dtype, and whether it fits.
func (d DType) fromInteger(n integer) (uint64, bool) {
	if !d.IsFloat() {
		if n.negative {
			return -n.magnitude, n.magnitude <= bounds[d].below
		}
		return n.magnitude, n.magnitude <= bounds[d].above
	}
	// An integer above 2^53 is rounded on its way to float64, and rounding again to a narrower float could give the
	// wrong neighbour. So replace the 11 low bits, which float64 may drop, with a sticky bit above them.
	// The conversion to float64 is then exact, and the one rounding that is left sees that the value is no tie.
	const lost = 1<<11 - 1
	if d != Float64 && n.magnitude >= 1<<53 && n.magnitude&lost != 0 {
		n.magnitude = n.magnitude&^lost | (lost + 1)
	}
	if n.negative {
		return d.fromFloat(-float64(n.magnitude))
	}
	return d.fromFloat(float64(n.magnitude))
}

// fromFloat returns x's bits in this dtype, and whether it fits.
// A finite x does not fit a float dtype if it would round to infinity. That starts halfway between the dtype's greatest
// value and the next power of two. Any other dtype takes only whole numbers.
func (d DType) fromFloat(x float64) (uint64, bool) {
	size := math.Abs(x)
	overflows := func(bound float64) bool { return size >= bound && size <= math.MaxFloat64 }
	switch d {
	case Float16:
		return uint64(elem.ToFloat16(x)), !overflows(0x1p16 - 0x1p4)
	case BFloat16:
		return uint64(elem.ToBFloat16(x)), !overflows(0x1p128 - 0x1p119)
	case Float32:
		return uint64(math.Float32bits(float32(x))), !overflows(0x1p128 - 0x1p103)
	case Float64:
		return math.Float64bits(x), true
	}
	if x != math.Trunc(x) || size >= 0x1p64 {
		return 0, false
	}
	return d.fromInteger(integer{x < 0, uint64(size)})
}

// store sets element i of data to the low bits of word.
func (d DType) store(data []byte, i int, word uint64) {
	switch d.Size() {
	case 1:
		data[i] = byte(word)
	case 2:
		binary.LittleEndian.PutUint16(data[2*i:], uint16(word))
	case 4:
		binary.LittleEndian.PutUint32(data[4*i:], uint32(word))
	default:
		binary.LittleEndian.PutUint64(data[8*i:], word)
	}
}

// load returns the bits of element i of data, which need not be aligned.
func (d DType) load(data []byte, i int) uint64 {
	switch d.Size() {
	case 1:
		return uint64(data[i])
	case 2:
		return uint64(binary.LittleEndian.Uint16(data[2*i:]))
	case 4:
		return uint64(binary.LittleEndian.Uint32(data[4*i:]))
	}
	return binary.LittleEndian.Uint64(data[8*i:])
}

// toFloat reads the bits of a float dtype.
func (d DType) toFloat(word uint64) float64 {
	switch d {
	case Float16:
		return float64(elem.Float16(word).Float32())
	case BFloat16:
		return float64(elem.BFloat16(word).Float32())
	case Float32:
		return float64(math.Float32frombits(uint32(word)))
	}
	return math.Float64frombits(word)
}

// toInteger reads the bits of a bool or integer dtype. Signed ones are in two's complement.
func (d DType) toInteger(word uint64) integer {
	if b := bounds[d]; b.below > 0 && word > b.above {
		return integer{true, 2*b.below - word}
	}
	return integer{false, word}
}

// Holds reports whether Convert accepts every value of from when it converts to d.
func (d DType) Holds(from DType) bool {
	if from.IsFloat() {
		return d == from || d.IsFloat() && (from == Float16 || d.Size() > from.Size())
	}
	_, least := d.fromInteger(integer{true, bounds[from].below})
	_, greatest := d.fromInteger(integer{false, bounds[from].above})
	return least && greatest
}

// Convert returns t in a dtype, by the rules of a [Decoder], or an error that names the first value that
// does not fit. The data of t need not be aligned. If it is aligned and already has that dtype, the result shares it.
func Convert(t Tensor, dtype DType) (Tensor, error) {
	if t.DType == Bool {
		if err := CheckBools(t.Name, dtype); err != nil {
			return Tensor{}, err
		}
		if bytes.Count(t.Data, []byte{0})+bytes.Count(t.Data, []byte{1}) < len(t.Data) { // far quicker than the search
			i := slices.IndexFunc(t.Data, func(b byte) bool { return b > 1 })
			return Tensor{}, fault.Invalid.Errorf("%s: got the byte %d as a bool, want 0 or 1", element(t.Name, unravel(i, t.Shape)), t.Data[i])
		}
	}
	if t.DType != dtype {
		return convert(t, dtype)
	}
	if !elem.Aligned(t.Data, dtype.Size()) {
		t.Data = append(elem.Make(len(t.Data))[:0], t.Data...)
	}
	return t, nil
}

// convert returns t in another dtype. The data of t need not be aligned.
func convert(t Tensor, to DType) (Tensor, error) {
	from, count := t.DType, len(t.Data)/t.DType.Size()
	data := elem.Make(count * to.Size())
	done := 0
	if from == Float64 && to == Float32 {
		done = narrowFloats(elem.View[float32](data), t.Data)
	}
	for i := done; i < count; i++ {
		word, fits := from.load(t.Data, i), false
		if from.IsFloat() {
			word, fits = to.fromFloat(from.toFloat(word))
		} else {
			word, fits = to.fromInteger(from.toInteger(word))
		}
		if !fits {
			return Tensor{}, fault.Invalid.Errorf("%s: got %s %s, want %s",
				element(t.Name, unravel(i, t.Shape)), from, from.appendJSON(nil, from.load(t.Data, i)), to.domain())
		}
		to.store(data, i, word)
	}
	t.DType, t.Data = to, data
	return t, nil
}

// narrowFloats is a fast path from float64, NumPy's default, to float32. It stops at a value that may overflow,
// and returns how many it converted.
func narrowFloats(dst []float32, src []byte) int {
	for i := range dst {
		x := math.Float64frombits(binary.LittleEndian.Uint64(src[8*i:]))
		if math.Abs(x) > math.MaxFloat32 {
			return i
		}
		dst[i] = float32(x)
	}
	return len(dst)
}

// unravel returns the index of the element at position i of a row-major tensor.
func unravel(i int, shape []int) []int {
	index := make([]int, len(shape))
	for axis := len(shape) - 1; axis >= 0; axis-- {
		index[axis], i = i%shape[axis], i/shape[axis]
	}
	return index
}
