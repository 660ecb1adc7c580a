package offline

import (
	"io"
	"os"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// lengthBytes is the size of the number that starts a safetensors file: the length of its header.
const lengthBytes = 8

// readSafetensors reads only the header. Each column then reads its own section of the file, so the file may exceed memory.
func (d *dataset) readSafetensors(file *os.File, size int64, headerBytes uint64) error {
	if most := min(size-lengthBytes, maxHeaderBytes); headerBytes > uint64(most) {
		return fault.Malformed.Errorf("the safetensors header claims %d bytes, want at most %d; is the file cut short?", headerBytes, most)
	}
	header := make([]byte, headerBytes)
	if _, err := file.ReadAt(header, lengthBytes); err != nil {
		return err
	}
	tensors, metadata, err := tensor.Decoder{Limits: tensor.Limits{Rank: unlimited, Tensors: unlimited}}.SafetensorsHeader(header)
	if err != nil {
		return err
	}
	d.definition = []byte(metadata[definitionKey])
	if text, given := metadata[hintsKey]; given {
		if err := schema.Decode([]byte(text), &d.hints); err != nil {
			return err
		}
	}
	next := int64(lengthBytes + len(header))
	for _, t := range tensors {
		bytes, ok := tensor.Spec{DType: t.DType, Shape: t.Shape}.Size()
		if !ok {
			return fault.Malformed.Errorf("%q has the impossible shape %v", t.Name, t.Shape)
		}
		offset, length := next, int64(bytes)
		open := func(column) (io.Reader, error) { return io.NewSectionReader(file, offset, length), nil }
		if err := d.add(t.Name, tensor.Spec{DType: t.DType, Shape: t.Shape}, open); err != nil {
			return err
		}
		if next += length; length > size-offset {
			return fault.Malformed.Errorf("the file is cut short: %q needs %d bytes, and %d are left", t.Name, length, size-offset)
		}
	}
	if next != size {
		return fault.Malformed.Errorf("%d bytes follow the last tensor", size-next)
	}
	return nil
}
