package offline

import (
	"io"
	"os"

	"github.com/replayring/replayring/internal/fault"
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
	next := int64(lengthBytes + len(header))
	for _, t := range tensors {
		c, err := newColumn(t.Name, t.DType, t.Shape)
		if err != nil {
			return err
		}
		offset, length := next, int64(c.rows)*int64(c.width())
		if length > size-offset {
			return fault.Malformed.Errorf("the file is cut short: %q needs %d bytes, and %d are left", t.Name, length, size-offset)
		}
		c.open = func() (io.Reader, error) { return io.NewSectionReader(file, offset, length), nil }
		d.columns, next = append(d.columns, c), next+length
	}
	if next != size {
		return fault.Malformed.Errorf("%d bytes follow the last tensor", size-next)
	}
	return nil
}
