package host

import (
	"unsafe"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

type (
	integer interface {
		uint8 | int8 | uint16 | int16 | uint32 | int32 | uint64 | int64
	}
	float  interface{ float32 | float64 }
	number interface{ integer | float }
)

// vector is n consecutive elements. As an input, a vector of one element broadcasts to any length.
type vector struct {
	first unsafe.Pointer
	n     int
	dtype tensor.DType
}

// vectorOf returns all of a's elements. The kernels use unchecked pointers, so this is their only bounds check.
func vectorOf(a *device.Array) vector {
	n := a.Len()
	if n*a.DType.Size() > len(a.Host) {
		panic("host: an array is larger than its span")
	}
	return vector{start(a.Host), n, a.DType}
}

// slice returns n elements, from the given one on.
func (v vector) slice(from, n int) vector {
	if n <= 0 || from+n > v.n {
		panic("host: a vector sliced out of range")
	}
	return vector{unsafe.Add(v.first, from*v.dtype.Size()), n, v.dtype}
}

func (v vector) isHalf() bool { return v.dtype == tensor.Float16 || v.dtype == tensor.BFloat16 }

func elements[T any](v vector) []T { return unsafe.Slice((*T)(v.first), v.n) }

// reader indexes an input, repeating it if it has one element.
type reader[T any] struct {
	first unsafe.Pointer
	step  int
}

func read[T any](v vector) reader[T] {
	if v.n == 1 {
		return reader[T]{v.first, 0}
	}
	return reader[T]{v.first, elem.Size[T]()}
}

func (r reader[T]) at(i int) T { return *(*T)(unsafe.Add(r.first, i*r.step)) }

const (
	tileSide = 32
	tileSize = tileSide * tileSide
)

// tile is a buffer for elements that have been converted to a wider dtype. A stream's four tiles fit in the L1 cache.
type tile [tileSize]uint64

func (t *tile) vector(dtype tensor.DType, n int) vector {
	return vector{unsafe.Pointer(unsafe.SliceData(t[:n])), n, dtype}
}

// widen returns v converted to dtype, in t.
func (t *tile) widen(dtype tensor.DType, v vector) vector {
	wide := t.vector(dtype, v.n)
	cast(wide, v)
	return wide
}
