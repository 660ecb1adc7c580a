package offline

import (
	"io"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// A chunk is the tensors of some consecutive rows. Its first tensor is never ragged, so that one's first axis counts the rows.

// chunkRows returns how many rows fit in chunkBytes, and at least 1. It counts nothing for the ragged columns.
func chunkRows(columns []column) int {
	width := 1
	for _, c := range columns {
		if c.axis == "" {
			width += min(c.width(), chunkBytes)
		}
	}
	return max(1, chunkBytes/width)
}

// cursor reads a column from its start.
type cursor struct {
	column
	reader io.Reader
	left   int // of its rows or steps
	buffer []byte
}

// read returns the next rows or steps, which are valid until it is called again.
func (c *cursor) read(count int) (tensor.Tensor, error) {
	size := count * c.width()
	if size > len(c.buffer) {
		c.buffer = elem.Make(size)
	}
	if _, err := io.ReadFull(c.reader, c.buffer[:size]); err != nil {
		return tensor.Tensor{}, unreadable(c.column, err)
	}
	c.left -= count
	return tensor.Tensor{Name: c.name, DType: c.DType, Shape: c.shape(count), Data: c.buffer[:size]}, nil
}

func (c *cursor) finish() error {
	if c.axis != "" && c.left > 0 {
		return fault.Malformed.Errorf("%q has %d steps, and %s adds up to %d", c.name, c.rows, tensor.LengthName(c.axis), c.rows-c.left)
	}
	if _, err := io.Copy(io.Discard, c.reader); err != nil { // archive/zip tests a checksum only once it has read to the end
		return unreadable(c.column, err)
	}
	return nil
}

func unreadable(c column, err error) error {
	return fault.Malformed.Errorf("cannot read %q: %w", c.name, err)
}

// eachChunk reads the columns side by side, and calls use with each chunk of rows and the number of its first row.
// A chunk is valid only during the call. The lengths of each ragged column must be among the columns.
func eachChunk(columns []column, use func(first int, chunk []tensor.Tensor) error) error {
	var fixed, ragged []*cursor
	for _, c := range columns {
		reader, err := c.open()
		if err != nil {
			return unreadable(c, err)
		}
		if next := (&cursor{column: c, reader: reader, left: c.rows}); c.axis == "" {
			fixed = append(fixed, next)
		} else {
			ragged = append(ragged, next)
		}
	}
	total, step := fixed[0].rows, chunkRows(columns)
	for first := 0; first < total; first += step {
		block := make([]tensor.Tensor, len(fixed))
		for i, c := range fixed {
			var err error
			if block[i], err = c.read(min(step, total-first)); err != nil {
				return err
			}
		}
		if err := addSteps(first, block, ragged, use); err != nil {
			return err
		}
	}
	for _, c := range slices.Concat(fixed, ragged) {
		if err := c.finish(); err != nil {
			return err
		}
	}
	return nil
}

// addSteps makes chunks of a block of rows and their ragged values. Each ends with the row that takes those to chunkBytes.
func addSteps(first int, block []tensor.Tensor, ragged []*cursor, use func(first int, chunk []tensor.Tensor) error) error {
	if len(ragged) == 0 {
		return use(first, block)
	}
	lengths := make([][]int64, len(ragged))
	for i, c := range ragged {
		given, err := tensor.Convert(block[indexOf(block, tensor.LengthName(c.axis))], tensor.Int64)
		if err != nil {
			return err
		}
		lengths[i] = elem.View[int64](given.Data)
	}
	for row := 0; row < len(lengths[0]); {
		from, steps := row, make([]int, len(ragged))
		for size := 0; row < len(lengths[0]) && size < chunkBytes; row++ {
			for i, c := range ragged {
				if err := c.checkLength(first+row, lengths[i][row], c.left-steps[i]); err != nil {
					return err
				}
				steps[i] += int(lengths[i][row])
				size += int(lengths[i][row]) * c.width()
			}
		}
		var chunk []tensor.Tensor
		chunk, block = cut(block, row-from, nil)
		for i, c := range ragged {
			values, err := c.read(steps[i])
			if err != nil {
				return err
			}
			chunk = append(chunk, values)
		}
		if err := use(first+from, chunk); err != nil {
			return err
		}
	}
	return nil
}

func (c column) checkLength(row int, length int64, left int) error {
	switch {
	case length < 0 || length > int64(left):
		return fault.Malformed.Errorf("row %d has the %s %d, and %q has %d steps left", row, tensor.LengthName(c.axis), length, c.name, left)
	case length > int64(maxRowBytes/c.width()):
		return fault.TooLarge.Errorf("row %d of %q has %d steps, want rows of at most %d bytes", row, c.name, length, maxRowBytes)
	}
	return nil
}

// cut returns views of a chunk's first rows and of the rest. Axes has the axis of each ragged tensor, whose lengths are int64.
func cut(chunk []tensor.Tensor, rows int, axes map[string]string) (head, rest []tensor.Tensor) {
	head, rest = slices.Clone(chunk), slices.Clone(chunk)
	for i, t := range chunk {
		count := rows
		if axis := axes[t.Name]; axis != "" {
			count = sum(valuesOf[int64](chunk, tensor.LengthName(axis))[:rows])
		}
		size := count * (len(t.Data) / max(t.Shape[0], 1))
		head[i].Shape, head[i].Data = append([]int{count}, t.Shape[1:]...), t.Data[:size]
		rest[i].Shape, rest[i].Data = append([]int{t.Shape[0] - count}, t.Shape[1:]...), t.Data[size:]
	}
	return head, rest
}

func sum(lengths []int64) (total int) {
	for _, length := range lengths {
		total += int(length)
	}
	return total
}

func indexOf(chunk []tensor.Tensor, name string) int {
	return slices.IndexFunc(chunk, func(t tensor.Tensor) bool { return t.Name == name })
}

// valuesOf returns the elements of a chunk's tensor, or nil if there is none.
func valuesOf[T any](chunk []tensor.Tensor, name string) []T {
	if i := indexOf(chunk, name); i >= 0 {
		return elem.View[T](chunk[i].Data)
	}
	return nil
}

// axesOf returns the axis of each column that is ragged.
func axesOf(columns []column) map[string]string {
	axes := map[string]string{}
	for _, c := range columns {
		axes[c.name] = c.axis
	}
	return axes
}
