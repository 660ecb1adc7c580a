package device

import (
	"errors"

	"github.com/replayring/replayring/tensor"
)

// Op is an elementwise operation or a reduction.
//
// Inputs and output share one dtype unless a comment says otherwise. Integers wrap. The 16-bit floats
// are computed in float32 and rounded once. Exp, Log, Pow, sums and products of matrices may differ
// between devices by rounding; every other result is the same bit for bit, the payload of a NaN aside.
type Op uint8

// The ops. Kernels rely on these numbers.
const (
	Add Op = iota // Add to Abs take no bool
	Sub
	Mul
	Div // floats only
	Pow // floats only
	Min // NaN if either is; the first where they compare equal
	Max // as Min
	Neg
	Abs
	Sqrt // floats only
	Exp  // floats only
	Log  // floats only
	Eq   // Eq to Ge take any dtype and give bool
	Ne
	Lt
	Le
	Gt
	Ge
	And // And, Or and Not take bool only
	Or
	Not
	Where // a bool, then two values of any one dtype
	Clip  // Min(Max(x, low), high)
	// Cast converts any dtype to any other. To a float it rounds once to nearest even, except that a
	// 64-bit integer reaches a 16-bit float by way of float64. From a float to an integer it truncates
	// and saturates, and NaN gives 0. Between integers it wraps. To bool it is x != 0.
	Cast
	Mean // Reduce only; NaN for a length of zero
)

// Accumulator returns the 64-bit dtype in which every device sums values of dtype. It holds each of them exactly.
func Accumulator(dtype tensor.DType) tensor.DType {
	switch {
	case dtype.IsFloat():
		return tensor.Float64
	case dtype == tensor.Uint64:
		return tensor.Uint64
	}
	return tensor.Int64
}

// ErrDeadline reports work that was given up at its deadline.
var ErrDeadline = errors.New("deadline passed")
