// Package tensor holds dtypes, conversion between them, and the JSON and safetensors codecs.
package tensor

import (
	"math"
	"math/bits"
	"slices"
)

// Tensor is a named, dense, row-major array. Data is little-endian and aligned for the dtype.
type Tensor struct {
	Name  string
	DType DType
	Shape []int
	Data  []byte
}

// Spec is a dtype and a shape. Where a spec describes a graph's value, -1 is a length that may vary.
type Spec struct {
	DType DType `json:"dtype"`
	Shape []int `json:"shape"`
}

// Size returns the bytes in a tensor of this spec. It reports false if a length is negative
// or the size overflows an int.
func (s Spec) Size() (int, bool) {
	size := uint64(s.DType.Size())
	for _, length := range s.Shape {
		// A length of 0 counts as 1, so that the other lengths of an empty tensor are checked too.
		high, low := bits.Mul64(size, uint64(max(length, 1)))
		if length < 0 || high != 0 || low > math.MaxInt {
			return 0, false
		}
		size = low
	}
	if slices.Contains(s.Shape, 0) {
		return 0, true
	}
	return int(size), true
}
