package offline

import (
	"archive/zip"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

func (d *dataset) readNPZ(file *os.File, size int64) error {
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return fault.Malformed.Errorf("the .npz is damaged or cut short: %w", err)
	}
	for _, member := range archive.File {
		if err := d.readMember(member); err != nil {
			return fmt.Errorf("%q: %w", member.Name, err)
		}
	}
	return nil
}

func openMember(member *zip.File) (npyHeader, io.Reader, error) {
	reader, err := member.Open() // it holds only memory, so it needs no closing
	if err != nil {
		return npyHeader{}, nil, fault.Malformed.Errorf("%w", err)
	}
	header, err := readNPYHeader(reader)
	return header, reader, err
}

func (d *dataset) readMember(member *zip.File) error {
	header, reader, err := openMember(member)
	if err != nil && !strings.HasSuffix(member.Name, ".npy") { // NumPy also opens an archive that holds other files
		d.misfits = append(d.misfits, misfit{columnName(member.Name), "is not a NumPy array"})
		return nil
	}
	if err != nil {
		return err
	}
	name := strings.TrimSuffix(member.Name, ".npy")
	if name == definitionName {
		if d.definition, err = io.ReadAll(io.LimitReader(reader, maxHeaderBytes)); err != nil {
			return fault.Malformed.Errorf("%w", err)
		}
		return nil
	}
	spec := tensor.Spec{DType: numpyDTypes[header.descr[1:]], Shape: header.shape}
	if spec.DType == 0 {
		d.misfits = append(d.misfits, misfit{columnName(name), fmt.Sprintf("has the dtype %.20q, want booleans, integers or floats", header.descr)})
		return nil
	}
	want, ok := spec.Size()
	if !ok {
		return fault.Malformed.Errorf("it has the impossible shape %v", header.shape)
	}
	if err := d.add(name, spec, d.memberOpener(member, header)); err != nil {
		return err
	}
	if have := member.UncompressedSize64 - uint64(header.length); have != uint64(want) {
		return fault.Malformed.Errorf("it has %d bytes, want %d for %s %v", have, want, spec.DType, header.shape)
	}
	return nil
}

func (d *dataset) memberOpener(member *zip.File, header npyHeader) func(column) (io.Reader, error) {
	unpacked := sync.OnceValues(func() (*os.File, error) { return d.unpack(member) })
	return func(c column) (reader io.Reader, err error) {
		if header.fortran {
			var file *os.File
			file, err = unpacked()
			reader = &transposed{source: file, column: c}
		} else {
			_, reader, err = openMember(member)
		}
		if header.descr[0] == '>' {
			reader = swapped{reader, c.DType.Size()}
		}
		return reader, err
	}
}

// unpack copies an array's bytes to a scratch file, where they can be read in any order.
func (d *dataset) unpack(member *zip.File) (*os.File, error) {
	_, reader, err := openMember(member)
	if err != nil {
		return nil, err
	}
	scratch, err := os.CreateTemp("", "replayring-")
	if err != nil {
		return nil, err
	}
	d.files, d.scratch = append(d.files, scratch), append(d.scratch, scratch.Name())
	_, err = io.Copy(scratch, reader)
	return scratch, err
}

// writeNPZ writes the columns one after another, uncompressed, with bfloat16 as float32.
func writeNPZ(ctx context.Context, w io.Writer, d *dataset, rows int, progress Progress) error {
	archive := zip.NewWriter(w)
	begin := func(name, descr string, shape []int) (io.Writer, error) {
		member, err := archive.CreateHeader(&zip.FileHeader{Name: name + ".npy", Method: zip.Store})
		if err == nil {
			_, err = member.Write(encodeNPYHeader(descr, shape))
		}
		return member, err
	}
	member, err := begin(definitionName, fmt.Sprint("|S", len(d.definition)), nil)
	if err != nil {
		return err
	}
	if _, err := member.Write(d.definition); err != nil {
		return err
	}
	for i, c := range d.columns {
		dtype := c.DType
		if dtype == tensor.BFloat16 {
			dtype = tensor.Float32
		}
		if member, err = begin(c.name, "<"+numpyType(dtype), c.shape(c.rows)); err != nil {
			return err
		}
		err = eachChunk([]column{c}, func(first int, chunk []tensor.Tensor) error {
			share := float64(first+chunk[0].Shape[0]) / float64(c.rows) // a ragged column counts steps
			progress("packing", (i*rows+int(share*float64(rows)))/len(d.columns), rows)
			t, err := tensor.Convert(chunk[0], dtype)
			if err == nil {
				_, err = member.Write(t.Data)
			}
			return cmp.Or(err, context.Cause(ctx))
		})
		if err != nil {
			return err
		}
	}
	return archive.Close()
}
