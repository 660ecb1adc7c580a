package client

import (
	"bytes"
	"slices"
	"strings"

	"github.com/replayring/replayring/tensor"
)

// Ragged returns the two tensors of a ragged field: a copy of the rows' values end to end, and _length.AXIS.
// The shape is that of one step. A call may get the lengths of an axis several times, once from each of its fields.
func Ragged[T Element](name, axis string, rows [][]T, shape ...int) []tensor.Tensor {
	width := 1
	for _, length := range shape {
		width *= length
	}
	lengths, steps := make([]int64, len(rows)), 0
	for i, row := range rows {
		// Rounding down leaves values over if a row ends within a step, and a call then refuses the tensor.
		lengths[i] = int64(len(row) / max(width, 1))
		steps += int(lengths[i])
	}
	return []tensor.Tensor{Tensor(name, slices.Concat(rows...), append([]int{steps}, shape...)...), Tensor(tensor.LengthName(axis), lengths, len(rows))}
}

// Text returns the two tensors of a string field.
func Text(name string, rows []string) []tensor.Tensor {
	joined := tensor.JoinStrings(name, rows)
	return []tensor.Tensor{joined.Values, joined.Lengths}
}

// Rows returns each row's elements of a batch's ragged field, which share its memory. The rows of windows follow each other.
func Rows[T Element](batch Batch, name, axis string) ([][]T, error) {
	if _, err := Values[T](batch, name); err != nil {
		return nil, err
	}
	field, err := findRagged(batch, name, axis)
	if err != nil {
		return nil, err
	}
	rows := make([][]T, field.Len())
	for i := range rows {
		rows[i] = elements[T](field.Row(i))
	}
	return rows, nil
}

// Strings returns each row's value of a batch's string field.
func Strings(batch Batch, name string) ([]string, error) {
	if _, err := Values[uint8](batch, name); err != nil {
		return nil, err
	}
	field, err := findRagged(batch, name, name)
	if err != nil {
		return nil, err
	}
	return field.Strings(), nil
}

func findRagged(batch Batch, name, axis string) (tensor.Ragged, error) {
	field, err := tensor.FindRagged(batch.Tensors, name, axis)
	if err != nil {
		return field, Invalid.errorf("%w", err)
	}
	return field, nil
}

// withLengthsOnce leaves out the repeats of each axis's lengths, which must be equal.
func withLengthsOnce(inputs []tensor.Tensor) ([]tensor.Tensor, error) {
	kept := make([]tensor.Tensor, 0, len(inputs))
	for _, t := range inputs {
		axis, isLength := strings.CutPrefix(t.Name, tensor.LengthName(""))
		first := -1
		if isLength {
			first = slices.IndexFunc(kept, func(other tensor.Tensor) bool { return other.Name == t.Name })
		}
		if first < 0 {
			kept = append(kept, t)
		} else if !bytes.Equal(kept[first].Data, t.Data) {
			return nil, Invalid.errorf("the fields on the axis %q have different lengths, want one length in each row; %q is given twice, and differs", axis, t.Name)
		}
	}
	return kept, nil
}
