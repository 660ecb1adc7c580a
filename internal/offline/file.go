// Package offline moves a table's rows to and from safetensors and .npz files, a few megabytes at a time.
// It also keeps checkpoints in files.
package offline

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const (
	chunkBytes     = 4 << 20
	maxHeaderBytes = 16 << 20
	maxRowBytes    = 1 << 30            // bounds what is allocated, since a compressed file can claim any size
	definitionKey  = "replayring.table" // holds the table's definition in safetensors' metadata
	definitionName = "_definition"      // holds it in an .npz, as an array
)

// Progress is called with the rows that a stage has done so far.
type Progress func(stage string, done, total int)

// column is one array of a file. Its spec is that of a row.
type column struct {
	name string
	tensor.Spec
	rows int
	open func() (io.Reader, error) // gives the rows in order, row-major and little-endian
}

func newColumn(name string, dtype tensor.DType, shape []int) (column, error) {
	if len(shape) == 0 {
		return column{}, fault.Invalid.Errorf("%q is a single value, want an array whose first axis is the rows", name)
	}
	if _, ok := (tensor.Spec{DType: dtype, Shape: shape}).Size(); !ok || slices.Contains(shape[1:], 0) {
		return column{}, fault.Malformed.Errorf("%q has the impossible shape %v", name, shape)
	}
	row := tensor.Spec{DType: dtype, Shape: shape[1:]}
	if width, ok := row.Size(); !ok || width > maxRowBytes {
		return column{}, fault.TooLarge.Errorf("%q has the shape %v, want rows of at most %d bytes", name, shape, maxRowBytes)
	}
	return column{name: name, Spec: row, rows: shape[0]}, nil
}

func (c column) width() int {
	width, _ := c.Size()
	return width
}

func (c column) shape(rows int) []int { return append([]int{rows}, c.Shape...) }

// chunkRows returns how many rows fit in chunkBytes, and at least 1.
func chunkRows(columns []column) int {
	width := 1
	for _, c := range columns {
		width += min(c.width(), chunkBytes)
	}
	return max(1, chunkBytes/width)
}

// dataset is an open file: columns of one length, and perhaps a table's definition.
type dataset struct {
	columns    []column
	definition []byte
	files      []*os.File
	scratch    []string // paths to remove at the end
}

// openDataset tells the format by the file's first bytes.
func openDataset(path string) (_ *dataset, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fault.Invalid.Errorf("%w", errors.Unwrap(err))
	}
	d := &dataset{files: []*os.File{file}}
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	start := make([]byte, lengthBytes+1)
	_, _ = file.ReadAt(start, 0) // a short file matches nothing
	switch {
	case bytes.HasPrefix(start, []byte("PK")) && start[3] != 0: // a safetensors header's length may start with PK too, but it is short
		err = d.readNPZ(file, info.Size())
	case start[lengthBytes] == '{':
		err = d.readSafetensors(file, info.Size(), binary.LittleEndian.Uint64(start))
	case !info.Mode().IsRegular():
		err = fault.Invalid.Errorf("want a file, since it is read twice: once to check it")
	default:
		err = fault.Malformed.Errorf("want safetensors, .npz or HDF5, but the file has %d bytes and starts with %q", info.Size(), start[:min(info.Size(), lengthBytes)])
	}
	if err != nil {
		return nil, err
	}
	return d, d.checkLengths()
}

func (d *dataset) checkLengths() error {
	if len(d.columns) == 0 {
		return fault.Invalid.Errorf("the file holds no arrays")
	}
	first, seen := d.columns[0], map[string]bool{}
	for _, c := range d.columns {
		if c.rows != first.rows {
			return fault.Invalid.Errorf("%q has %d rows and %q has %d, want the same number", first.name, first.rows, c.name, c.rows)
		}
		if seen[c.name] {
			return fault.Malformed.Errorf("the file holds %q twice", c.name)
		}
		seen[c.name] = true
	}
	return nil
}

func (d *dataset) close() {
	for _, file := range d.files {
		file.Close()
	}
	for _, path := range d.scratch {
		os.RemoveAll(path)
	}
}

// eachChunk reads the columns side by side, and calls use with each chunk of rows and the number of its first row.
// A chunk is valid only during the call.
func eachChunk(columns []column, use func(first int, chunk []tensor.Tensor) error) (err error) {
	total := columns[0].rows
	step := min(chunkRows(columns), total)
	readers, chunk := make([]io.Reader, len(columns)), make([]tensor.Tensor, len(columns))
	for i, c := range columns {
		if readers[i], err = c.open(); err != nil {
			return unreadable(c, err)
		}
		chunk[i] = tensor.Tensor{Name: c.name, DType: c.DType, Data: elem.Make(step * c.width())}
	}
	for first := 0; first < total; first += step {
		rows := min(step, total-first)
		for i, c := range columns {
			chunk[i].Shape, chunk[i].Data = c.shape(rows), chunk[i].Data[:rows*c.width()]
			if _, err := io.ReadFull(readers[i], chunk[i].Data); err != nil {
				return unreadable(c, err)
			}
		}
		if err := use(first, chunk); err != nil {
			return err
		}
	}
	for i, reader := range readers { // archive/zip tests a checksum only once it has read to the end
		if _, err := io.Copy(io.Discard, reader); err != nil {
			return unreadable(columns[i], err)
		}
	}
	return nil
}

func unreadable(c column, err error) error {
	return fault.Malformed.Errorf("cannot read %q: %w", c.name, err)
}

// unlimited turns off a limit here. The server applies its own, which the user can raise.
const unlimited = 1 << 30

func inFile(path string, err error) error { return fmt.Errorf("%s: %w", path, err) }

// sliceRows returns views of some of a chunk's rows.
func sliceRows(chunk []tensor.Tensor, from, to int) []tensor.Tensor {
	part := make([]tensor.Tensor, len(chunk))
	for i, t := range chunk {
		width := len(t.Data) / t.Shape[0]
		part[i] = tensor.Tensor{Name: t.Name, DType: t.DType, Shape: append([]int{to - from}, t.Shape[1:]...), Data: t.Data[from*width : to*width]}
	}
	return part
}
