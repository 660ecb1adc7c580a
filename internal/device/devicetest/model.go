package devicetest

import (
	"cmp"
	"math"
	"math/big"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// signature says what an elementwise op takes.
type signature struct {
	name   string
	op     device.Op
	arity  int
	admits func(tensor.DType) bool
}

func anyDType(tensor.DType) bool       { return true }
func isBool(dtype tensor.DType) bool   { return dtype == tensor.Bool }
func isNumber(dtype tensor.DType) bool { return dtype != tensor.Bool }
func isFloat(dtype tensor.DType) bool  { return dtype.IsFloat() }

// signatures has every op of Map but Cast.
var signatures = []signature{
	{"Add", device.Add, 2, isNumber}, {"Sub", device.Sub, 2, isNumber}, {"Mul", device.Mul, 2, isNumber},
	{"Div", device.Div, 2, isFloat}, {"Pow", device.Pow, 2, isFloat},
	{"Min", device.Min, 2, isNumber}, {"Max", device.Max, 2, isNumber},
	{"Neg", device.Neg, 1, isNumber}, {"Abs", device.Abs, 1, isNumber},
	{"Sqrt", device.Sqrt, 1, isFloat}, {"Exp", device.Exp, 1, isFloat}, {"Log", device.Log, 1, isFloat},
	{"Eq", device.Eq, 2, anyDType}, {"Ne", device.Ne, 2, anyDType}, {"Lt", device.Lt, 2, anyDType},
	{"Le", device.Le, 2, anyDType}, {"Gt", device.Gt, 2, anyDType}, {"Ge", device.Ge, 2, anyDType},
	{"And", device.And, 2, isBool}, {"Or", device.Or, 2, isBool}, {"Not", device.Not, 1, isBool},
	{"Where", device.Where, 3, anyDType}, {"Clip", device.Clip, 3, isNumber},
}

// input returns the dtype of the ith input when the op works on dtype.
func (s signature) input(i int, dtype tensor.DType) tensor.DType {
	if s.op == device.Where && i == 0 {
		return tensor.Bool
	}
	return dtype
}

func (s signature) output(dtype tensor.DType) tensor.DType {
	if device.Eq <= s.op && s.op <= device.Ge {
		return tensor.Bool
	}
	return dtype
}

// evaluate is the model of Map for one element. Only Cast needs the output's dtype.
func evaluate(op device.Op, out tensor.DType, in ...value) value {
	a, b := in[0], in[len(in)-1]
	switch op {
	case device.Cast:
		return converted(out, a)
	case device.Where:
		return in[2-a.bits]
	case device.Clip:
		return evaluate(device.Min, out, evaluate(device.Max, out, a, in[1]), in[2])
	case device.Min, device.Max:
		if b.isNaN() || (op == device.Min && holds(device.Lt, b, a)) || (op == device.Max && holds(device.Gt, b, a)) {
			return b
		}
		return a
	case device.Eq, device.Ne, device.Lt, device.Le, device.Gt, device.Ge:
		return boolean(holds(op, a, b))
	case device.And:
		return boolean(a.bits == 1 && b.bits == 1)
	case device.Or:
		return boolean(a.bits == 1 || b.bits == 1)
	case device.Not:
		return boolean(a.bits == 0)
	}
	if !a.dtype.IsFloat() {
		return wrapped(a.dtype, lowBits(integerResult(op, a.integer(), b.integer())))
	}
	// A float64 has over twice the digits of a float32, so computing a basic operation in it and rounding again gives the same bits.
	x := floatResult(op, a.float(), b.float())
	if a.dtype != tensor.Float64 {
		x = float64(float32(x))
	}
	return rounded(a.dtype, x)
}

func holds(op device.Op, a, b value) bool {
	if a.isNaN() || b.isNaN() {
		return op == device.Ne
	}
	order := a.integer().Cmp(b.integer())
	if a.dtype.IsFloat() {
		order = cmp.Compare(a.float(), b.float())
	}
	switch {
	case order < 0:
		return op == device.Lt || op == device.Le || op == device.Ne
	case order > 0:
		return op == device.Gt || op == device.Ge || op == device.Ne
	}
	return op == device.Eq || op == device.Le || op == device.Ge
}

func integerResult(op device.Op, a, b *big.Int) *big.Int {
	switch op {
	case device.Add:
		return a.Add(a, b)
	case device.Sub:
		return a.Sub(a, b)
	case device.Mul:
		return a.Mul(a, b)
	case device.Neg:
		return a.Neg(a)
	}
	return a.Abs(a)
}

func lowBits(n *big.Int) uint64 { return n.And(n, new(big.Int).SetUint64(math.MaxUint64)).Uint64() }

// floatResult avoids the arguments at which Go's Exp, Log and Pow are wrong on amd64, by way of a square root.
func floatResult(op device.Op, a, b float64) float64 {
	switch subnormal := 0 < a && a < 0x1p-1022; {
	case op == device.Exp && a > 700:
		return math.Exp(a/2) * math.Exp(a/2)
	case op == device.Log && subnormal:
		return 2 * math.Log(math.Sqrt(a))
	case op == device.Pow && subnormal:
		return math.Pow(math.Sqrt(a), 2*b)
	}
	switch op {
	case device.Add:
		return a + b
	case device.Sub:
		return a - b
	case device.Mul:
		return a * b
	case device.Div:
		return a / b
	case device.Pow:
		return math.Pow(a, b)
	case device.Neg:
		return -a
	case device.Abs:
		return math.Abs(a)
	case device.Sqrt:
		return math.Sqrt(a)
	case device.Exp:
		return math.Exp(a)
	}
	return math.Log(a)
}

// slack returns the units in the last place by which a device may differ from the model's result, want.
func slack(op device.Op, want value, in []value) float64 {
	if op != device.Exp && op != device.Log && op != device.Pow {
		return 0
	}
	x := in[0].float()
	switch {
	case x == 0 || math.IsInf(x, 0) || math.IsNaN(x+in[len(in)-1].float()) || (op == device.Pow && math.Abs(x) == 1):
		return 0 // the special cases of C99
	case want.dtype.Size() == 2:
		return 1
	case op == device.Pow && want.dtype == tensor.Float64:
		// Go takes a logarithm and squares repeatedly, so its error grows with both.
		return 8 + 2*math.Abs(math.Log(math.Abs(x))) + min(math.Abs(in[1].float()), 1<<30)
	}
	return 8
}

// converted is the model of Cast.
func converted(to tensor.DType, v value) value {
	switch {
	case v.dtype.IsFloat() && to.IsFloat():
		return rounded(to, v.float())
	case v.dtype.IsFloat() && to == tensor.Bool:
		return boolean(v.float() != 0)
	case v.dtype.IsFloat():
		return saturated(to, v.float())
	case to == tensor.Bool:
		return boolean(v.bits != 0)
	case to == tensor.Float32:
		x, _ := new(big.Float).SetInt(v.integer()).Float32()
		return rounded(to, float64(x))
	case to.IsFloat():
		x, _ := v.integer().Float64()
		return rounded(to, x)
	}
	return wrapped(to, lowBits(v.integer()))
}

func saturated(to tensor.DType, x float64) value {
	if math.IsNaN(x) {
		return value{to, 0}
	}
	low, high := value{to, 0}, wrapped(to, math.MaxUint64)
	if signed(to) {
		low, high = value{to, high.bits/2 + 1}, value{to, high.bits / 2}
	}
	n, _ := big.NewFloat(max(-1e30, min(x, 1e30))).Int(nil)
	switch {
	case n.Cmp(low.integer()) < 0:
		return low
	case n.Cmp(high.integer()) > 0:
		return high
	}
	return wrapped(to, lowBits(n))
}
