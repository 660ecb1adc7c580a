package tensor

import (
	"encoding/binary"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// LengthName returns the name of the tensor that holds each row's length on a ragged axis.
func LengthName(axis string) string { return "_length." + axis }

// HasName returns the name of the tensor that says which rows have a late field.
func HasName(field string) string { return "_has." + field }

// Form says how a field is written in the JSON of a table's routes. The zero Form is a plain tensor.
type Form struct {
	// Axis, unless empty, is the field's ragged axis. A row's value is then a list of any length.
	Axis string
	// IsString makes a row's value a string. The field is ragged Uint8 on Axis.
	IsString bool
	// Late lets a Decoder take rows that leave the field out or give null, as an append's may.
	Late bool
	// Shape is the field's declared shape, which for a ragged field is that of one step.
	Shape []int
}

// Ragged is a ragged field or a string field of a batch. Make one with [NewRagged], [FindRagged] or [JoinStrings].
// To send it, put both Values and Lengths among a request's tensors. Fields on one axis share one Lengths.
type Ragged struct {
	// Values holds the rows' values end to end. Its shape is the sum of the lengths, then the field's shape.
	Values Tensor
	// Lengths is the Int64 tensor _length.AXIS, which has the shape of _id.
	Lengths Tensor

	offsets []int // in steps: where each row starts, and then where the last one ends
}

// NewRagged returns an error unless the lengths add up to the first axis of the values. The result shares their memory.
func NewRagged(values, lengths Tensor) (Ragged, error) {
	if !values.isWhole() || len(values.Shape) == 0 {
		return Ragged{}, fault.Invalid.Errorf("%q is %s %v with %d bytes, want the rows' values end to end", values.Name, values.DType, values.Shape, len(values.Data))
	}
	if !lengths.isWhole() || lengths.DType != Int64 {
		return Ragged{}, fault.Invalid.Errorf("%q is %s %v with %d bytes, want an int64 for each row", lengths.Name, lengths.DType, lengths.Shape, len(lengths.Data))
	}
	steps, end := values.Shape[0], 0
	offsets := make([]int, 1, 1+len(lengths.Data)/8)
	for word := range slices.Chunk(lengths.Data, 8) {
		length := binary.LittleEndian.Uint64(word) // a negative one is too large
		if length > uint64(steps-end) {
			return Ragged{}, fault.Invalid.Errorf("%q gives row %d the length %d, and %q has %d steps left", lengths.Name, len(offsets)-1, int64(length), values.Name, steps-end)
		}
		end += int(length)
		offsets = append(offsets, end)
	}
	if end != steps {
		return Ragged{}, fault.Invalid.Errorf("%q adds up to %d, and %q has %d steps", lengths.Name, end, values.Name, steps)
	}
	return Ragged{values, lengths, offsets}, nil
}

// isWhole reports whether the data is as long as the dtype and the shape say.
func (t Tensor) isWhole() bool {
	size, ok := Spec{t.DType, t.Shape}.Size()
	return ok && t.DType != 0 && size == len(t.Data)
}

// FindRagged returns the field of a batch that has this name and lies on this axis. A string's axis is its name.
func FindRagged(tensors []Tensor, name, axis string) (Ragged, error) {
	var found [2]Tensor
	for i, wanted := range [...]string{name, LengthName(axis)} {
		at := slices.IndexFunc(tensors, func(t Tensor) bool { return t.Name == wanted })
		if at < 0 {
			return Ragged{}, fault.Invalid.Errorf("the batch has no tensor %q", wanted)
		}
		found[i] = tensors[at]
	}
	return NewRagged(found[0], found[1])
}

// JoinStrings copies strings into a string field. The server refuses any that is not UTF-8.
func JoinStrings(name string, rows []string) Ragged {
	lengths, offsets := make([]int64, len(rows)), make([]int, len(rows)+1)
	for i, row := range rows {
		lengths[i], offsets[i+1] = int64(len(row)), offsets[i]+len(row)
	}
	data := make([]byte, 0, offsets[len(rows)])
	for _, row := range rows {
		data = append(data, row...)
	}
	return Ragged{Tensor{name, Uint8, []int{len(data)}, data}, lengthsOf(name, []int{len(rows)}, lengths), offsets}
}

func lengthsOf(axis string, shape []int, lengths []int64) Tensor {
	return Tensor{LengthName(axis), Int64, shape, elem.Bytes(lengths)}
}

func withFirstAxis(length int, rest []int) []int { return append([]int{length}, rest...) }

// Len returns the number of rows. Those of windows are counted one window after another.
func (r Ragged) Len() int { return max(len(r.offsets)-1, 0) }

// Row returns a row's value, whose shape is its length and then the field's shape. It shares the memory of Values.
func (r Ragged) Row(i int) Tensor {
	return Tensor{r.Values.Name, r.Values.DType, withFirstAxis(r.length(i), r.Values.Shape[1:]), r.bytes(i)}
}

// Strings returns a copy of each row of a string field.
func (r Ragged) Strings() []string {
	rows := make([]string, r.Len())
	for i := range rows {
		rows[i] = string(r.bytes(i))
	}
	return rows
}

func (r Ragged) length(i int) int { return r.offsets[i+1] - r.offsets[i] }

func (r Ragged) bytes(i int) []byte {
	width := len(r.Values.Data) / max(r.Values.Shape[0], 1)
	start, end := r.offsets[i]*width, r.offsets[i+1]*width
	return r.Values.Data[start:end:end]
}
