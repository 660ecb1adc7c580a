package graph

import (
	"math"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// computed compiles a node whose one value, out, is made by a function.
func computed(out *value, compute func(*run) (device.Array, error)) compiled {
	return compiled{symbol{value: out}, func(r *run) (err error) {
		r.registers[out.register], err = compute(r)
		return err
	}}
}

func compileShape(c *compiler, n *node) compiled {
	x := c.in(n, 1)[0]
	shape := []int{len(x.shape)}
	return computed(c.newValue(tensor.Int64, shape), func(r *run) (device.Array, error) {
		out, err := r.work.Array(nil, tensor.Int64, shape)
		copy(elem.View[int](out.Host), r.registers[x.register].Shape)
		return out, err
	})
}

func compileReshape(c *compiler, n *node) compiled {
	in := c.in(n, 1)[0]
	lengths, shape, constant := c.lengths(n)
	if constant {
		c.check(resolveShape(shape, in.shape))
	}
	return computed(c.result(in.dtype, shape), func(r *run) (device.Array, error) {
		x, resolved := r.registers[in.register], r.work.Shape(shape)[:0]
		for _, v := range lengths {
			some, err := device.Read[int](&r.work, r.registers[v.register].Span)
			if err != nil {
				return x, err
			}
			resolved = append(resolved, some...)
		}
		err := resolveShape(resolved, x.Shape)
		x.Shape = resolved
		return x, err
	})
}

// lengths compiles a reshape's "shape", which is a list of scalars or the name of one vector. It returns those
// operands, the shape as far as literals give it, and whether they give all of it.
func (c *compiler) lengths(n *node) (values []*value, shape []int, constant bool) {
	list, rank := []jsontext.Value{n.raw("shape")}, 1
	if list[0].Kind() != '"' {
		n.required("shape", &list)
		rank = 0
	}
	shape, constant = []int{}, true
	for _, operand := range list {
		v := c.operand(operand, tensor.Int64)
		count := elements(v.shape)
		if len(v.shape) != rank || count == unknown || count > c.limits.Rank+batchAxes {
			c.invalid(`"shape": %.100s has shape %v; want a list of scalars, or one short vector of known length`, operand, v.shape)
		}
		if c.err != nil {
			return nil, nil, false
		}
		values = append(values, v)
		if literal := c.program.registers[v.register]; literal.DType != 0 {
			shape = append(shape, elem.View[int](literal.Host)...)
		} else {
			shape, constant = append(shape, slices.Repeat([]int{unknown}, count)...), false
		}
	}
	return values, shape, constant
}

// resolveShape checks that shape holds as many elements as from. It replaces a -1 in shape, unless from has an unknown length.
func resolveShape(shape, from []int) error {
	given, err := knownElements(shape)
	free, total := slices.Index(shape, unknown), elements(from)
	switch {
	case err != nil || free >= 0 && slices.Contains(shape[free+1:], unknown):
		return fault.Invalid.Errorf("cannot reshape to %v: want lengths of 0 or more, and at most one -1", shape)
	case total == unknown:
		return nil
	case free < 0 && given != total, free >= 0 && (given == 0 || total%given != 0):
		return fault.Invalid.Errorf("cannot reshape %v to %v", from, shape)
	case free >= 0:
		shape[free] = total / given
	}
	return nil
}

func compileConcat(c *compiler, n *node) compiled {
	in := c.in(n, oneOrMore)
	axis := c.axis(optionalZero[int](n, "axis"), len(in[0].shape))
	return c.kernel(concatenation(in[0].dtype, axis), in...)
}

func concatenation(dtype tensor.DType, axis int) kernel {
	shapeOf := func(work *device.Work, in []device.Array) ([]int, error) {
		shape := work.Shape(in[0].Shape)
		for _, a := range in[1:] {
			if len(a.Shape) != len(shape) || !compatible(a.Shape[:axis], shape[:axis]) || !compatible(a.Shape[axis+1:], shape[axis+1:]) {
				return nil, fault.Invalid.Errorf("shapes %v and %v do not join along axis %d", in[0].Shape, a.Shape, axis)
			}
			joined := shape[axis] + a.Shape[axis]
			if joined < 0 || min(shape[axis], a.Shape[axis]) == unknown {
				joined = unknown
			}
			for i, length := range a.Shape {
				shape[i] = max(shape[i], length)
			}
			shape[axis] = joined
		}
		return shape, nil
	}
	// Devices have no concat, so this is a scatter. It treats the result as a ring whose rows are the indices
	// before the axis, and each operand as one column of those rows.
	return kernel{dtype, shapeOf, func(r *run, stream device.Stream, out device.Array, in []device.Array) error {
		slots, err := r.series(0, 1, elements(out.Shape[:axis]))
		if err != nil {
			return err
		}
		ring, stride := out.Span, out.Size/len(slots)
		r.columns = r.columns[:0]
		for _, part := range in {
			if width := part.Size / len(slots); width > 0 {
				r.columns = append(r.columns, device.Column{Ring: ring, Stride: stride, Width: width, Slots: slots, Batch: part.Span})
				ring = ring.Slice(width, ring.Size)
			}
		}
		return stream.Scatter(r.columns)
	}}
}

// selection returns the operands of take or filter: a value with rows, and the indices or mask that select among them.
// A selector of dtype 0 may have any, and is int64 if it is a literal.
func (c *compiler) selection(n *node, dtype tensor.DType) (x, selector *value) {
	list := n.operands(2)
	if x = c.operand(list[0], 0); len(x.shape) == 0 {
		c.invalid("%.100s is a scalar, which has no rows to %s", list[0], n.op)
	}
	if list[1].Kind() != '"' && dtype == 0 {
		dtype = tensor.Int64
	}
	return x, c.operand(list[1], dtype)
}

func compileTake(c *compiler, n *node) compiled {
	x, indices := c.selection(n, 0)
	axis := c.axis(optionalZero[int](n, "axis"), len(x.shape))
	if c.err != nil {
		return compiled{}
	}
	if indices.dtype == tensor.Bool || indices.dtype.IsFloat() {
		c.invalid("the indices are %s, want integers; for a mask there is filter", indices.dtype)
	}
	return computed(c.result(x.dtype, slices.Concat(x.shape[:axis], indices.shape, x.shape[axis+1:])), func(r *run) (out device.Array, err error) {
		x, indices := r.registers[x.register], r.registers[indices.register]
		chosen, err := device.ReadAs[int](&r.work, indices, tensor.Int64)
		if err != nil {
			return out, err
		}
		slots, err := device.Scratch[int32](&r.work, len(chosen))
		if err != nil {
			return out, err
		}
		rows := x.Shape[axis]
		for i, index := range chosen {
			if index < -rows || index >= rows || index < 0 && indices.DType == tensor.Uint64 {
				return out, fault.Invalid.Errorf("index %d is out of range for %d rows, on axis %d", index, rows, axis)
			}
			slots[i] = int32((index + rows) % rows)
		}
		return r.gatherAlong(x, axis, indices.Shape, slots)
	})
}

func compileFilter(c *compiler, n *node) compiled {
	x, mask := c.selection(n, tensor.Bool)
	if c.err != nil {
		return compiled{}
	}
	c.check(checkMask(mask.shape, x.shape))
	return computed(c.newValue(x.dtype, slices.Concat([]int{unknown}, x.shape[1:])), func(r *run) (out device.Array, err error) {
		x, mask := r.registers[x.register], r.registers[mask.register]
		if err := checkMask(mask.Shape, x.Shape); err != nil {
			return out, err
		}
		keep, err := device.Read[bool](&r.work, mask.Span)
		if err != nil {
			return out, err
		}
		slots, err := device.Scratch[int32](&r.work, len(keep))
		if err != nil {
			return out, err
		}
		slots = slots[:0]
		for i, kept := range keep {
			if kept {
				slots = append(slots, int32(i))
			}
		}
		return r.gatherAlong(x, 0, []int{len(slots)}, slots)
	})
}

func checkMask(mask, x []int) error {
	if !compatible(mask, x[:1]) {
		return fault.Invalid.Errorf("the mask has shape %v, want %v: one flag for each row", mask, x[:1])
	}
	return nil
}

// gatherAlong copies the parts of x at some indices of one axis, on x's device. In the result, picked replaces that axis.
func (r *run) gatherAlong(x device.Array, axis int, picked []int, picks []int32) (out device.Array, err error) {
	shape := r.work.Shape(r.work.Shape(x.Shape[:axis], picked...), x.Shape[axis+1:]...)
	if x.Size == 0 || len(picks) == 0 {
		return r.work.Array(x.GPU, x.DType, shape)
	}
	outer, length, slots := elements(x.Shape[:axis]), x.Shape[axis], picks
	if outer > 1 {
		if slots, err = device.Scratch[int32](&r.work, outer*len(picks)); err != nil {
			return out, err
		}
		for i := range slots {
			slots[i] = int32(i/len(picks)*length) + picks[i%len(picks)]
		}
	}
	width := x.Size / (outer * length)
	return r.gather(x, shape, device.Column{Ring: x.Span, Stride: width, Width: width, Slots: slots})
}

// gather returns a new array on x's device, filled from a column whose ring lies in x.
func (r *run) gather(x device.Array, shape []int, from device.Column) (out device.Array, err error) {
	if parts := x.Size / from.Stride; parts > math.MaxInt32 {
		return out, fault.TooLarge.Errorf("the value has %d rows, and the limit is %d", parts, math.MaxInt32)
	}
	if out, err = r.work.Array(x.GPU, x.DType, shape); err != nil {
		return out, err
	}
	from.Batch = out.Span
	r.columns = append(r.columns[:0], from)
	return out, r.work.Gather(r.columns)
}
