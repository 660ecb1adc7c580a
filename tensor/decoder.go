package tensor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/replayring/replayring/internal/fault"
)

// Limits bounds what a Decoder accepts. A zero field takes its default.
type Limits struct {
	Rank        int // axes of a field, default 8; a tensor may add a batch axis and a time axis
	Tensors     int // fields in one body, default 256; a few more are allowed for names such as _id
	Depth       int // nesting of JSON objects and arrays, default 64
	HeaderBytes int // of a safetensors header, default 1 MiB
}

const (
	leadingAxes     = 2  // batch and time, allowed on top of Limits.Rank
	reservedTensors = 16 // names such as _id, allowed on top of Limits.Tensors
)

func (l Limits) withDefaults() Limits {
	return Limits{
		Rank:        cmp.Or(l.Rank, 8),
		Tensors:     cmp.Or(l.Tensors, 256),
		Depth:       cmp.Or(l.Depth, 64),
		HeaderBytes: cmp.Or(l.HeaderBytes, 1<<20),
	}
}

func (l Limits) checkRank(name string, rank int) error {
	if rank-leadingAxes > l.Rank {
		return fault.TooLarge.Errorf("tensor %q has at least %d axes; the limit is %d, besides those for batch and time",
			name, rank, l.Rank)
	}
	return nil
}

func (l Limits) checkCount(tensors int) error {
	if tensors-reservedTensors > l.Tensors {
		return fault.TooLarge.Errorf("the body holds at least %d tensors; the limit is %d fields", tensors, l.Tensors)
	}
	return nil
}

// Decoder reads bodies of named tensors, and converts each to the dtype that its reader wants.
//
// A value converts only if the new dtype can represent it. Numbers round once to the nearest float, 1.0 is an integer,
// 0 and 1 are booleans, and booleans are numbers except in _id and _frame_index.
// Overflow and fractions as integers are refused.
type Decoder struct {
	// DTypeOf gives the dtype for a tensor. An error from it ends the decoding, and is returned unchanged.
	DTypeOf func(name string) (DType, error)
	// DefaultOf, unless nil, gives the one element, in the tensor's dtype, that fills its value in the JSON rows which lack it
	// while others have it. It returns nil for a tensor that all rows must then have. For a string it gives the whole text.
	DefaultOf func(name string) []byte
	// FormOf, unless nil, says which tensors JSON holds as ragged lists, as strings or as late fields.
	FormOf func(name string) Form
	// Reserve, unless nil, is called before JSON takes memory for what its text does not spell out, such as defaults and lengths.
	// An error from it ends the decoding, and is returned unchanged.
	Reserve func(bytes int) error
	Limits  Limits
	// MaxBytes bounds the decoded data of one body. Zero is no limit.
	MaxBytes int
	// Ignore lists keys to drop, by their flattened names: "info" also drops "info.time". In JSON such a key may hold
	// any value, and only some rows may have it. Its value is still subject to Limits.Depth, and its entry in a
	// safetensors header to the other Limits. It does not count towards MaxBytes, and DTypeOf is not asked about it.
	Ignore []string
}

func (d Decoder) checkBytes(size int) error {
	if d.MaxBytes > 0 && size > d.MaxBytes {
		return fault.TooLarge.Errorf("the tensors take more than %d bytes once decoded; send fewer rows at a time", d.MaxBytes)
	}
	return nil
}

// CheckBools returns an error if a tensor of booleans may not be converted to a dtype, whatever its values.
// As row ids or as the places of frames they are surely a mask, which as numbers would name only 0 and 1.
func CheckBools(name string, wanted DType) error {
	switch {
	case wanted == Bool:
	case name == "_group" || name == "_lease" || strings.HasPrefix(name, LengthName("")):
		return fault.Invalid.Errorf(`%q holds booleans, want whole numbers; to use a mask, apply it to those`, name)
	case name == "_id":
		return fault.Invalid.Errorf(`"_id" holds booleans, want ids; to use a mask, apply it to the rows' ids`)
	case name == "_frame_index" || strings.HasPrefix(name, "_frame_index."):
		return fault.Invalid.Errorf("%.300q holds booleans, want the places of frames", name)
	}
	return nil
}

// element names one part of a tensor, as in `tensor "obs"[3][0]`.
func element(name string, index []int) string {
	var b strings.Builder
	fmt.Fprintf(&b, "tensor %q", name)
	for _, i := range index {
		fmt.Fprintf(&b, "[%d]", i)
	}
	return b.String()
}
