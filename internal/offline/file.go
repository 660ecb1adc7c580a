// Package offline moves a table's rows to and from safetensors and .npz files, a few megabytes at a time.
// It also keeps checkpoints in files.
package offline

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

const (
	chunkBytes     = 4 << 20
	maxHeaderBytes = 16 << 20
	maxRowBytes    = 1 << 30            // bounds what is allocated, since a compressed file can claim any size
	definitionKey  = "replayring.table" // holds the table's definition in safetensors' metadata
	hintsKey       = "replayring.hints" // holds hints there
	definitionName = "_definition"      // holds it in an .npz, as an array
)

// Progress is called with the rows that a stage has done so far.
type Progress func(stage string, done, total int)

// column is one array of a file. Its spec is that of a row or, if it is ragged, of a step.
type column struct {
	name string
	tensor.Spec
	rows int                       // or steps
	axis string                    // if it is ragged. Only a table's definition can tell
	open func() (io.Reader, error) // gives the rows in order, row-major and little-endian
}

// add takes in an array, as a column or else as a misfit.
func (d *dataset) add(name string, spec tensor.Spec, open func(column) (io.Reader, error)) error {
	name = columnName(name)
	if len(spec.Shape) == 0 {
		d.misfits = append(d.misfits, misfit{name, "is a single value, want an array whose first axis is the rows"})
		return nil
	}
	c := column{name: name, Spec: tensor.Spec{DType: spec.DType, Shape: spec.Shape[1:]}, rows: spec.Shape[0]}
	if width, ok := c.Size(); !ok || width > maxRowBytes {
		return fault.TooLarge.Errorf("%q has the shape %v, want rows of at most %d bytes", name, spec.Shape, maxRowBytes)
	} else if width == 0 {
		d.misfits = append(d.misfits, misfit{name, fmt.Sprintf("has the shape %v, want values in each row", spec.Shape)})
		return nil
	}
	c.open = func() (io.Reader, error) { return open(c) }
	d.columns = append(d.columns, c)
	return nil
}

func (c column) width() int {
	width, _ := c.Size()
	return width
}

func (c column) shape(rows int) []int { return append([]int{rows}, c.Shape...) }

// dataset is an open file: columns, and perhaps a table's definition.
type dataset struct {
	columns    []column
	misfits    []misfit
	ends       []column // the end flags that are not imported
	definition []byte
	hints      *hints   // nil unless the Python package wrote it
	notes      []string // for the user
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
	start := make([]byte, 40)    // enough to show what else it is, such as a Git LFS pointer
	_, _ = file.ReadAt(start, 0) // a short file matches nothing
	switch {
	case isNPZ(start):
		err = d.readNPZ(file, info.Size())
	case isSafetensors(start):
		err = d.readSafetensors(file, info.Size(), binary.LittleEndian.Uint64(start))
	case !info.Mode().IsRegular():
		err = fault.Invalid.Errorf("want a file, since it is read twice: once to check it")
	default:
		err = fault.Malformed.Errorf("want safetensors, .npz, Parquet or HDF5, but the file has %d bytes and starts with %q", info.Size(), start[:min(info.Size(), int64(len(start)))])
	}
	if err != nil {
		return nil, err
	}
	return d, d.checkNames()
}

// isNPZ checks the fourth byte too, since the length of a safetensors header may start with PK, but is short.
func isNPZ(start []byte) bool { return bytes.HasPrefix(start, []byte("PK")) && start[3] != 0 }

func isSafetensors(start []byte) bool { return start[lengthBytes] == '{' }

func (d *dataset) checkNames() error {
	names := d.names()
	if len(names) == 0 {
		return fault.Invalid.Errorf("the file holds no arrays")
	}
	for i, name := range names[1:] {
		if name == names[i] {
			return fault.Malformed.Errorf("the file holds %q twice", name)
		}
	}
	return nil
}

// names returns those of all the arrays, in order.
func (d *dataset) names() (names []string) {
	for _, c := range d.columns {
		names = append(names, c.name)
	}
	for _, m := range d.misfits {
		names = append(names, m.name)
	}
	slices.Sort(names)
	return names
}

func (d *dataset) has(name string) bool {
	return slices.ContainsFunc(d.columns, func(c column) bool { return c.name == name })
}

// arrange marks the columns that are ragged in a table, and returns the number of rows, on which the others must agree.
func (d *dataset) arrange(table *schema.Table) (rows int, err error) {
	votes, usual := map[int]int{}, ""
	for i := range d.columns {
		c := &d.columns[i]
		if c.axis = table.Fields[c.name].Ragged; c.axis == "" {
			if votes[c.rows]++; usual == "" || cmp.Or(votes[c.rows]-votes[rows], c.rows-rows) > 0 {
				rows, usual = c.rows, c.name
			}
		} else if !d.has(tensor.LengthName(c.axis)) {
			return 0, fault.Invalid.Errorf("%q is ragged or a string, and the file lacks its lengths, %s", c.name, tensor.LengthName(c.axis))
		}
	}
	misfits := slices.Clone(d.misfits)
	for _, c := range d.columns {
		if c.axis == "" && c.rows != rows {
			misfits = append(misfits, misfit{c.name, fmt.Sprintf("has %d rows and %q has %d, want the same number", c.rows, usual, rows)})
		}
	}
	return rows, refusal(misfits)
}

func (d *dataset) close() {
	for _, file := range d.files {
		file.Close()
	}
	for _, path := range d.scratch {
		os.RemoveAll(path)
	}
}

// unlimited turns off a limit here. The server applies its own, which the user can raise.
const unlimited = 1 << 30

func inFile(path string, err error) error { return fmt.Errorf("%s: %w", path, err) }
