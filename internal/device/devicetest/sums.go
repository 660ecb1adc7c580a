package devicetest

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// summand draws any integer, or a float that float64 sums and multiplies exactly. The order of the terms
// then does not matter, and a device must match the model to the bit.
func (r *rig) summand(dtype tensor.DType) value {
	if dtype.IsFloat() {
		return rounded(dtype, float64(r.random.IntN(8191)-4095)/1024)
	}
	return r.anyValue(dtype)
}

// sameSum is near with no slack, except that a sum of zero may have either sign.
func sameSum(got, want value) bool {
	return near(got, want, 0) || (want.dtype.IsFloat() && got.float() == want.float())
}

// folded is the model of Reduce for one element.
func folded(op device.Op, dtype tensor.DType, terms []value) value {
	if op == device.Min || op == device.Max {
		best := terms[0]
		for _, term := range terms {
			best = evaluate(op, dtype, best, term)
		}
		return best
	}
	sum, bits := 0.0, uint64(0)
	for _, term := range terms {
		if bits += term.bits; dtype.IsFloat() {
			sum += term.float()
		}
	}
	switch {
	case op == device.Mean:
		return rounded(dtype, sum/float64(len(terms)))
	case dtype.IsFloat():
		return rounded(dtype, sum)
	}
	return wrapped(dtype, bits)
}

func (r *rig) checkReduce(op device.Op, in array) {
	r.Helper()
	what, input := fmt.Sprintf("Reduce by op %d of %s %v", op, in.dtype, in.shape), r.input(in)
	shape := []int{in.shape[0], in.shape[2]}
	terms := make([]value, in.shape[1])
	for nth, got := range r.result(what, in.dtype, shape, func(out device.Array) error { return r.stream.Reduce(op, out, input) }) {
		for i := range terms {
			terms[i] = in.at(nth/shape[1], i, nth%shape[1])
		}
		want := folded(op, in.dtype, terms)
		if !near(got, want, 0) && (op == device.Min || op == device.Max || !sameSum(got, want)) {
			r.Errorf("%s: element %d is %v, want %v", what, nth, got, want)
			return
		}
	}
}

func reductions(dtype tensor.DType, length int) []device.Op {
	var ops []device.Op
	if dtype != tensor.Bool {
		ops = append(ops, device.Add)
	}
	if dtype.IsFloat() {
		ops = append(ops, device.Mean)
	}
	if length > 0 {
		ops = append(ops, device.Min, device.Max)
	}
	return ops
}

func reduceMatchesModel(r *rig) {
	for _, dtype := range dtypes {
		shapes := [][]int{{1, 1, 1}, {2, 0, 3}, {40, 3, 1}, {3, 5, 7}, {2, 1500, 1}, {2, 400, 3}, {2, 2, 1100}}
		if dtype == tensor.Float32 || dtype == tensor.Int16 {
			shapes = append(shapes, []int{1, 100_003, 1}, []int{2, 9001, 3})
		}
		for _, shape := range shapes {
			in := filled(dtype, shape, r.summand)
			for _, op := range reductions(dtype, shape[1]) {
				r.checkReduce(op, in)
			}
		}
		special := edges(dtype)
		pairs := filled(dtype, []int{300, 2, 1}, func(tensor.DType) value { return pick(r, special...) })
		for _, op := range reductions(dtype, 2) {
			r.checkReduce(op, pairs)
		}
	}
}

// reduceKeepsFirstExtremeAndNaN plants values in rows long enough to be folded in parts.
func reduceKeepsFirstExtremeAndNaN(r *rig) {
	const length = 5000
	negativeZero := math.Copysign(0, -1)
	for _, dtype := range []tensor.DType{tensor.BFloat16, tensor.Float32} {
		for _, c := range []struct {
			op   device.Op
			rest float64
		}{{device.Min, 1}, {device.Max, -1}} {
			values := slices.Repeat([]float64{c.rest}, 5*length)
			for row, zeros := range [][2]float64{{0, negativeZero}, {negativeZero, 0}} {
				values[row*length+1021] = zeros[0]
				for i := 1022; i < length; i++ {
					values[row*length+i] = zeros[1]
				}
			}
			values[2*length], values[3*length+2345], values[5*length-1] = math.NaN(), math.NaN(), math.NaN()
			r.checkReduce(c.op, floatArray(dtype, []int{5, length, 1}, values...))
		}
	}
}

// sumsAccumulateInFloat64 adds ones to a number that would absorb them in float32.
func sumsAccumulateInFloat64(r *rig) {
	for _, dtype := range []tensor.DType{tensor.BFloat16, tensor.Float32} {
		terms := slices.Repeat([]float64{1}, 66)
		terms[0], terms[65] = 0x1p40, -0x1p40
		r.checkReduce(device.Add, floatArray(dtype, []int{1, 66, 1}, terms...))
		r.checkReduce(device.Mean, floatArray(dtype, []int{1, 66, 1}, terms...))
		r.checkMatMul([]int{1, 1}, floatArray(dtype, []int{1, 66}, terms...), floatArray(dtype, []int{66, 1}, slices.Repeat([]float64{1}, 66)...))
	}
	// The products are as wide as the sum: in float32 these two would cancel.
	r.checkMatMul([]int{1, 1}, floatArray(tensor.Float32, []int{1, 2}, 4097, -4096), floatArray(tensor.Float32, []int{2, 1}, 4097, 4098))
	r.checkMatMul([]int{1, 1}, floatArray(tensor.Float16, []int{1, 3}, 0x1p15, 0x1p-10, -0x1p15), floatArray(tensor.Float16, []int{3, 1}, 0x1p15, 1, 0x1p15))
}

// dotted is the model of MatMul for the element at index.
func dotted(a, b array, index []int) value {
	rank := len(index)
	left, right := slices.Clone(index), slices.Clone(index)
	sum, bits := 0.0, uint64(0)
	for l := range a.shape[rank-1] {
		left[rank-1], right[rank-2] = l, l
		x, y := a.at(left...), b.at(right...)
		if bits += x.bits * y.bits; a.dtype.IsFloat() {
			sum += x.float() * y.float()
		}
	}
	if a.dtype.IsFloat() {
		return rounded(a.dtype, sum)
	}
	return wrapped(a.dtype, bits)
}

func (r *rig) checkMatMul(shape []int, a, b array) {
	r.Helper()
	what, x, y := fmt.Sprintf("MatMul of %s %v and %v", a.dtype, a.shape, b.shape), r.input(a), r.input(b)
	for nth, got := range r.result(what, a.dtype, shape, func(out device.Array) error { return r.stream.MatMul(out, x, y, distant()) }) {
		if want := dotted(a, b, indexOf(nth, shape)); !sameSum(got, want) {
			r.Errorf("%s: element %d is %v, want %v", what, nth, got, want)
			return
		}
	}
}

func matMulMatchesModel(r *rig) {
	for _, dtype := range dtypes[1:] {
		for _, c := range []struct{ out, a, b []int }{
			{[]int{1, 1}, []int{1, 1}, []int{1, 1}},
			{[]int{2, 3}, []int{2, 0}, []int{0, 3}},
			{[]int{3, 5}, []int{3, 7}, []int{7, 5}},
			{[]int{1, 1}, []int{1, 3001}, []int{3001, 1}},
			{[]int{34, 37}, []int{34, 35}, []int{35, 37}},
			{[]int{3, 2, 2}, []int{3, 2, 4}, []int{3, 4, 2}},
			{[]int{2, 3, 4, 2, 3}, []int{2, 1, 4, 2, 5}, []int{1, 3, 4, 5, 3}},
			{[]int{3, 2, 1, 2}, []int{1, 1, 1, 3}, []int{3, 2, 3, 2}},
		} {
			r.checkMatMul(c.out, filled(dtype, c.a, r.summand), filled(dtype, c.b, r.summand))
		}
		if inf := math.Inf(1); dtype.IsFloat() { // a zero is not a term to skip
			r.checkMatMul([]int{2, 2}, floatArray(dtype, []int{2, 2}, 0, 1, 2, 3), floatArray(dtype, []int{2, 2}, inf, 1, 1, -inf))
		}
	}
}

// matMulKeepsDeadline asks for 10^11 terms, as one matrix and as many thin ones. No GPU sums them in a
// millisecond, and a simulated one that ignored the deadline would run until the tests time out.
func matMulKeepsDeadline(r *rig) {
	for _, c := range []struct{ out, a, b []int }{
		{[]int{4096, 4096}, []int{4096, 6000}, []int{6000, 4096}},
		{[]int{2048, 2048, 2, 2}, []int{2048, 1, 2, 6000}, []int{1, 2048, 6000, 2}},
	} {
		operand := func(shape []int) device.Array {
			return device.Array{DType: tensor.Int8, Shape: shape, Span: r.alloc(count(shape))}
		}
		out, a, b := operand(c.out), operand(c.a), operand(c.b)
		for _, allowed := range []time.Duration{-time.Second, time.Millisecond} {
			if err := r.stream.MatMul(out, a, b, time.Now().Add(allowed)); !errors.Is(err, device.ErrDeadline) {
				r.Fatalf("a product of %v that is allowed %v gave %v, want ErrDeadline", c.out, allowed, err)
			}
		}
		r.checkMatMul([]int{2, 2}, filled(tensor.Int8, []int{2, 3}, r.summand), filled(tensor.Int8, []int{3, 2}, r.summand))
	}
}

func discountMatchesModel(r *rig) {
	for _, dtype := range dtypes {
		if !dtype.IsFloat() {
			continue
		}
		for _, c := range []struct {
			sums, width, longest int
			gamma                float64
		}{{0, 1, 1, 1}, {1, 1, 1, 0.5}, {9000, 1, 3, 0.99}, {50, 3, 40, 0.9}, {20, 2, 4, 0}} {
			ends, total := make([]int, c.sums), 0
			for i := range ends {
				total += 1 + r.random.IntN(c.longest)
				ends[i] = total
			}
			in, what := filled(dtype, []int{total, c.width}, r.plainValue), fmt.Sprintf("Discount of %s, %+v", dtype, c)
			starts := append([]int{0}, ends...)
			for nth, got := range r.result(what, dtype, []int{c.sums, c.width}, func(out device.Array) error {
				return r.stream.Discount(out, r.input(in), ends, c.gamma)
			}) {
				sum, factor := 0.0, 1.0
				for row := starts[nth/c.width]; row < ends[nth/c.width]; row++ {
					sum, factor = sum+float64(factor*in.at(row, nth%c.width).float()), factor*c.gamma
				}
				if want := rounded(dtype, sum); got != want {
					r.Fatalf("%s: element %d is %v, want %v", what, nth, got, want)
				}
			}
		}
	}
}
