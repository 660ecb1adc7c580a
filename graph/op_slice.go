package graph

import (
	"math"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// sliceKeys are a slice's bounds, each of which may be left out.
var sliceKeys = [...]string{"start", "stop", "step"}

// bounds has a value for each of sliceKeys, or absent.
type bounds [len(sliceKeys)]int

const absent = math.MinInt

// resolve returns the indices that the bounds pick on an axis, by Python's rules: count of them, from first on and step apart.
func (b bounds) resolve(length int) (first, step, count int, err error) {
	switch step = b[2]; step {
	case 0:
		return 0, 0, 0, fault.Invalid.Errorf(`"step" is 0, want any other whole number`)
	case absent:
		step = 1
	}
	low, high := 0, length
	if step < 0 {
		low, high = -1, length-1
	}
	clamp := func(bound, otherwise int) int {
		if bound == absent {
			return otherwise
		} else if bound < 0 {
			bound += length
		}
		return min(max(bound, low), high)
	}
	if step > 0 {
		first, count = clamp(b[0], low), clamp(b[1], high)-clamp(b[0], low)
	} else {
		first, count = clamp(b[0], high), clamp(b[0], high)-clamp(b[1], low)
	}
	if count <= 0 {
		return 0, 1, 0, nil
	}
	return first, step, (count-1)/max(step, -step) + 1, nil
}

func compileSlice(c *compiler, n *node) compiled {
	x := c.in(n, 1)[0]
	axis := c.axis(optionalZero[int](n, "axis"), len(x.shape))
	literals, operands := c.sliceBounds(n)
	if c.err != nil {
		return compiled{}
	}
	shape := slices.Clone(x.shape)
	_, _, count, err := literals.resolve(max(shape[axis], 0))
	if c.check(err); shape[axis] == unknown || operands != [len(sliceKeys)]*value{} {
		count = unknown
	}
	shape[axis] = count
	return computed(c.newValue(x.dtype, shape), func(r *run) (out device.Array, err error) {
		given := literals
		for i, v := range operands {
			if v == nil {
				continue
			}
			if given[i], err = r.readBound(sliceKeys[i], r.registers[v.register]); err != nil {
				return out, err
			}
		}
		return r.slice(r.registers[x.register], axis, given)
	})
}

// sliceBounds returns the bounds that are literals, and the operands of those that only a run knows.
func (c *compiler) sliceBounds(n *node) (literals bounds, operands [len(sliceKeys)]*value) {
	for i, key := range sliceKeys {
		given := n.raw(key)
		if literals[i] = absent; given == nil {
			continue
		}
		var dtype tensor.DType
		if given.Kind() != '"' {
			dtype = tensor.Int64
		}
		v := c.operandAt(`"`+key+`"`, given, dtype)
		if v.dtype == tensor.Bool || v.dtype.IsFloat() {
			c.invalid("%q is %s, want a whole number; add a cast", key, v.dtype)
		}
		switch c.check(checkScalar(`"`+key+`"`, v.shape)); {
		case c.err != nil:
		case given.Kind() == '"':
			operands[i] = v
		default:
			literals[i] = max(elem.View[int](c.program.registers[v.register].Host)[0], absent+1)
		}
	}
	return literals, operands
}

func (r *run) readBound(key string, a device.Array) (int, error) {
	if err := checkScalar(`"`+key+`"`, a.Shape); err != nil {
		return 0, err
	}
	bound, err := device.ReadAs[int](&r.work, a, tensor.Int64)
	switch {
	case err != nil:
		return 0, err
	case bound[0] < 0 && a.DType == tensor.Uint64: // it has wrapped
		return math.MaxInt, nil
	}
	return max(bound[0], absent+1), nil
}

// slice copies a part of x, on x's device.
func (r *run) slice(x device.Array, axis int, b bounds) (out device.Array, err error) {
	length := x.Shape[axis]
	first, step, count, err := b.resolve(length)
	if err != nil || count == length && step == 1 {
		return x, err
	}
	shape := r.work.Shape(x.Shape)
	if shape[axis] = count; x.Size == 0 || count == 0 {
		return r.work.Array(x.GPU, x.DType, shape)
	}
	if step == 1 { // each index before the axis has one run of bytes to copy
		outer := elements(x.Shape[:axis])
		slots, err := r.series(0, 1, outer)
		if err != nil {
			return out, err
		}
		stride := x.Size / outer
		width := stride / length
		return r.gather(x, shape, device.Column{Ring: x.Slice(first*width, x.Size), Stride: stride, Width: count * width, Slots: slots})
	}
	picks, err := r.series(first, step, count)
	if err != nil {
		return out, err
	}
	return r.gatherAlong(x, axis, shape[axis:axis+1], picks)
}

// series returns count numbers, from first on and step apart.
func (r *run) series(first, step, count int) ([]int32, error) {
	numbers, err := device.Scratch[int32](&r.work, count)
	for i := range numbers {
		numbers[i] = int32(first + i*step)
	}
	return numbers, err
}
