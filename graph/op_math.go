package graph

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// kernel is an op that a device computes. The compiler calls shape with the lengths that it knows, and each run
// calls it again with the real ones, so one function both infers and checks. It runs on a GPU if any operand is there.
type kernel struct {
	dtype tensor.DType
	shape func(work *device.Work, in []device.Array) ([]int, error)
	apply func(r *run, stream device.Stream, out device.Array, in []device.Array) error
}

// kernel compiles a node that applies k to some values.
func (c *compiler) kernel(k kernel, in ...*value) compiled {
	if c.err != nil {
		return compiled{}
	}
	arrays := make([]device.Array, len(in))
	for i, v := range in {
		arrays[i] = v.array()
	}
	shape, err := k.shape(&c.work, arrays)
	c.check(err)
	out := c.result(k.dtype, shape)
	return compiled{symbol{value: out}, func(r *run) (err error) {
		r.operands = r.operands[:0]
		for _, v := range in {
			r.operands = append(r.operands, r.registers[v.register])
		}
		r.registers[out.register], err = r.launch(&k, r.operands)
		return err
	}}
}

// result is newValue for a shape that an op has computed, which may be too large.
func (c *compiler) result(dtype tensor.DType, shape []int) *value {
	_, err := knownElements(shape)
	c.check(err)
	return c.newValue(dtype, shape)
}

// launch allocates a kernel's result, moves the operands to its device, and queues it. It may change in.
func (r *run) launch(k *kernel, in []device.Array) (out device.Array, err error) {
	shape, err := k.shape(&r.work, in)
	if err != nil {
		return out, err
	}
	var place device.Device
	if i := slices.IndexFunc(in, func(a device.Array) bool { return a.GPU != nil }); i >= 0 {
		place = in[i].GPU
	}
	if out, err = r.work.Array(place, k.dtype, shape); err != nil || out.Size == 0 {
		return out, err
	}
	for i := range in {
		if in[i].Span, err = r.work.Move(in[i].Span, place); err != nil {
			return out, err
		}
	}
	stream, err := r.work.Stream(place)
	if err != nil {
		return out, err
	}
	return out, k.apply(r, stream, out, in)
}

// domain is the dtypes that an op takes.
type domain uint8

const (
	numbers domain = iota
	floats
	flags
	anything
)

func (d domain) check(op string, dtype tensor.DType) error {
	switch {
	case d == numbers && dtype == tensor.Bool:
		return fault.Invalid.Errorf("%s takes numbers, not bool; add a cast", op)
	case d == floats && !dtype.IsFloat():
		return fault.Invalid.Errorf("%s takes floats, not %s; add a cast", op, dtype)
	case d == flags && dtype != tensor.Bool:
		return fault.Invalid.Errorf("%s takes bool, not %s", op, dtype)
	}
	return nil
}

var elementwiseOps = map[string]struct {
	op       device.Op
	operands int
	domain   domain // the ops that take anything are the comparisons, which give bool
}{
	"add": {device.Add, 2, numbers}, "sub": {device.Sub, 2, numbers}, "mul": {device.Mul, 2, numbers},
	"div": {device.Div, 2, floats}, "pow": {device.Pow, 2, floats},
	"min": {device.Min, 2, numbers}, "max": {device.Max, 2, numbers}, "clip": {device.Clip, 3, numbers},
	"neg": {device.Neg, 1, numbers}, "abs": {device.Abs, 1, numbers},
	"sqrt": {device.Sqrt, 1, floats}, "exp": {device.Exp, 1, floats}, "log": {device.Log, 1, floats},
	"eq": {device.Eq, 2, anything}, "ne": {device.Ne, 2, anything}, "lt": {device.Lt, 2, anything},
	"le": {device.Le, 2, anything}, "gt": {device.Gt, 2, anything}, "ge": {device.Ge, 2, anything},
	"and": {device.And, 2, flags}, "or": {device.Or, 2, flags}, "not": {device.Not, 1, flags},
}

func elementwise(op device.Op, dtype tensor.DType) kernel {
	return kernel{dtype, broadcastAll, func(_ *run, stream device.Stream, out device.Array, in []device.Array) error {
		return stream.Map(op, out, in...)
	}}
}

func broadcastAll(work *device.Work, in []device.Array) (shape []int, err error) {
	for _, a := range in {
		if shape, err = broadcast(work, shape, a.Shape); err != nil {
			return nil, err
		}
	}
	return shape, nil
}

func compileElementwise(c *compiler, n *node) compiled {
	rule := elementwiseOps[n.op]
	in := c.in(n, rule.operands)
	dtype := in[0].dtype
	c.check(rule.domain.check(n.op, dtype))
	if rule.domain == anything {
		dtype = tensor.Bool
	}
	return c.kernel(elementwise(rule.op, dtype), in...)
}

func compileWhere(c *compiler, n *node) compiled {
	list := n.operands(3)
	flag, choices := c.operand(list[0], tensor.Bool), c.operands(list[1:])
	return c.kernel(elementwise(device.Where, choices[0].dtype), flag, choices[0], choices[1])
}

func compileConst(c *compiler, n *node) compiled {
	var dtype tensor.DType
	n.optional("dtype", &dtype)
	return compiled{symbol: symbol{value: c.constant(n.requiredRaw("value"), dtype)}}
}

func compileCast(c *compiler, n *node) compiled {
	var dtype tensor.DType
	n.required("dtype", &dtype)
	x := c.in(n, 1)[0]
	if x.dtype == dtype {
		return compiled{symbol: symbol{value: x}}
	}
	return c.kernel(elementwise(device.Cast, dtype), x)
}

var reductions = map[string]device.Op{"reduce_sum": device.Add, "reduce_mean": device.Mean, "reduce_min": device.Min, "reduce_max": device.Max}

// reduction reduces the axes from first up to end, which are either one axis or all.
type reduction struct {
	op         device.Op
	first, end int
	keepDims   bool
}

func compileReduce(c *compiler, n *node) compiled {
	x := c.in(n, 1)[0]
	f := reduction{op: reductions[n.op], end: len(x.shape), keepDims: optionalZero[bool](n, "keepdims")}
	if n.raw("axis") != nil {
		n.required("axis", &f.first)
		f.first = c.axis(f.first, len(x.shape))
		f.end = f.first + 1
	}
	dtype := x.dtype
	switch {
	case f.op == device.Mean && !dtype.IsFloat():
		dtype = tensor.Float64
	case f.op == device.Add && dtype == tensor.Bool:
		dtype = tensor.Int64
	}
	return c.kernel(kernel{dtype, f.shape, f.apply}, x)
}

func (f reduction) shape(work *device.Work, in []device.Array) ([]int, error) {
	shape := in[0].Shape
	if (f.op == device.Min || f.op == device.Max) && elements(shape[f.first:f.end]) == 0 {
		return nil, fault.Invalid.Errorf("an empty value, of shape %v, has no least or greatest element", shape)
	}
	if !f.keepDims {
		return work.Shape(shape[:f.first], shape[f.end:]...), nil
	}
	shape = work.Shape(shape)
	for axis := f.first; axis < f.end; axis++ {
		shape[axis] = 1
	}
	return shape, nil
}

// apply views the operand as [outer, reduced, inner], which is the only form that a device reduces.
func (f reduction) apply(r *run, stream device.Stream, out device.Array, in []device.Array) error {
	x, err := r.work.Cast(in[0], out.DType)
	if err != nil {
		return err
	}
	outer, inner := elements(x.Shape[:f.first]), elements(x.Shape[f.end:])
	x.Shape, out.Shape = r.work.Shape(nil, outer, elements(x.Shape[f.first:f.end]), inner), r.work.Shape(nil, outer, inner)
	return stream.Reduce(f.op, out, x)
}

func compileMatMul(c *compiler, n *node) compiled {
	in := c.in(n, 2)
	c.check(numbers.check(n.op, in[0].dtype))
	return c.kernel(kernel{in[0].dtype, productShape, multiply}, in...)
}

// matrices reads two shapes as NumPy's matmul does: a vector is a row on the left and a column on the
// right. It returns both padded to one rank of at least 2, and the shape of their product at that rank.
func matrices(work *device.Work, left, right []int) (a, b, product []int, err error) {
	if len(left) == 0 || len(right) == 0 {
		return nil, nil, nil, fault.Invalid.Errorf("matmul takes no scalar, and the shapes are %v and %v", left, right)
	}
	a, b = left, right
	if len(b) == 1 {
		b = work.Shape(b, 1)
	}
	for len(a) < len(b) {
		a = work.Shape([]int{1}, a...)
	}
	for len(b) < len(a) {
		b = work.Shape([]int{1}, b...)
	}
	batchRank := len(a) - 2
	batch, err := broadcast(work, a[:batchRank], b[:batchRank])
	if err != nil || !compatible(a[batchRank+1:], b[batchRank:batchRank+1]) {
		return nil, nil, nil, fault.Invalid.Errorf("shapes %v and %v do not multiply", left, right)
	}
	return a, b, work.Shape(batch, a[batchRank], b[batchRank+1]), nil
}

// productShape is the shape that matmul gives. It drops the axes that matrices added to vectors.
func productShape(work *device.Work, in []device.Array) ([]int, error) {
	_, _, shape, err := matrices(work, in[0].Shape, in[1].Shape)
	if err != nil {
		return nil, err
	}
	rows := len(shape) - 2
	if len(in[1].Shape) == 1 {
		shape = shape[:rows+1]
	}
	if len(in[0].Shape) == 1 {
		shape = slices.Delete(shape, rows, rows+1)
	}
	return shape, nil
}

func multiply(r *run, stream device.Stream, out device.Array, in []device.Array) (err error) {
	a, b := in[0], in[1]
	if a.Shape, b.Shape, out.Shape, err = matrices(&r.work, a.Shape, b.Shape); err != nil {
		return err
	}
	return stream.MatMul(out, a, b, r.deadline)
}
