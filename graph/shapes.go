package graph

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// unknown is a length that is known only at run time. The functions here serve both the compiler, which
// checks shapes as far as it knows them, and the run, which checks again with the real lengths.
const unknown = -1

// compatible reports whether two shapes can be equal, once their unknown lengths are known.
func compatible(a, b []int) bool {
	return slices.EqualFunc(a, b, func(x, y int) bool { return x == y || x == unknown || y == unknown })
}

// zeroUnknown returns shape with 0 for each unknown length.
func zeroUnknown(shape []int) []int {
	shape = slices.Clone(shape)
	for i := range shape {
		shape[i] = max(shape[i], 0)
	}
	return shape
}

// widen returns the most exact shape that covers both a and b: unknown wherever they differ. They must have one rank.
func widen(a, b []int) []int {
	shape := slices.Clone(a)
	for i := range shape {
		if a[i] != b[i] {
			shape[i] = unknown
		}
	}
	return shape
}

// elements returns the number of elements in a shape, or unknown. The shape must have passed knownElements.
func elements(shape []int) int {
	if slices.Contains(shape, unknown) && !slices.Contains(shape, 0) {
		return unknown
	}
	n := 1
	for _, length := range shape {
		n *= length
	}
	return n
}

// knownElements returns the product of the known lengths. It fails if that many elements of the widest dtype would overflow.
func knownElements(shape []int) (int, error) {
	widest := tensor.Spec{DType: tensor.Float64, Shape: slices.DeleteFunc(slices.Clone(shape), func(n int) bool { return n == unknown })}
	size, ok := widest.Size()
	if !ok {
		return 0, fault.TooLarge.Errorf("the shape %v is too large", shape)
	}
	return size / widest.DType.Size(), nil
}

// broadcast returns the shape that a and b broadcast to, as in NumPy.
func broadcast(work *device.Work, a, b []int) ([]int, error) {
	long, short := a, b
	if len(a) < len(b) {
		long, short = b, a
	}
	if len(short) == 0 || slices.Equal(a, b) {
		return long, nil
	}
	shape := work.Shape(long)
	tail := shape[len(long)-len(short):]
	for i, length := range short {
		switch {
		case length == tail[i] || length == 1:
		case tail[i] == 1 || tail[i] == unknown:
			tail[i] = length
		case length != unknown:
			return nil, fault.Invalid.Errorf("shapes %v and %v do not broadcast", a, b)
		}
	}
	return shape, nil
}

// axis converts an axis that may count from the end, as in NumPy, to one that counts from the front.
func (c *compiler) axis(axis, rank int) int {
	if axis < -rank || axis >= rank {
		c.invalid("axis %d is out of range for a value with %d axes", axis, rank)
		return 0
	}
	return (axis + rank) % rank
}
