package offline

import (
	"cmp"
	"io"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// layout writes the columns of an export side by side, each into its place in a safetensors file.
type layout struct {
	file     *os.File
	metadata map[string]string
	planned  []tensor.Tensor // with no data, and with the most rows or steps that each may get
	starts   map[string]int64
	written  map[string]int // rows or steps
}

// newLayout leaves room for the tensors of a batch, each with as many rows or steps as most gives for its name.
func newLayout(file *os.File, definition *schema.Table, like []tensor.Tensor, most func(name string) int) *layout {
	l := &layout{file: file, metadata: map[string]string{definitionKey: string(schema.Encode(definition))}, written: map[string]int{}}
	l.planned = resized(like, most)
	_, l.starts = l.place(l.planned)
	return l
}

func resized(like []tensor.Tensor, rows func(name string) int) (tensors []tensor.Tensor) {
	for _, t := range like {
		tensors = append(tensors, tensor.Tensor{Name: t.Name, DType: t.DType, Shape: append([]int{rows(t.Name)}, t.Shape[1:]...)})
	}
	return tensors
}

// place returns the header of a file, and where each tensor starts in that file.
func (l *layout) place(tensors []tensor.Tensor) (header []byte, starts map[string]int64) {
	header, offsets := tensor.EncodeSafetensorsHeader(tensors, l.metadata)
	starts = map[string]int64{}
	for name, offset := range offsets {
		starts[name] = int64(len(header) + offset)
	}
	return header, starts
}

// add writes the next rows of every column.
func (l *layout) add(chunk []tensor.Tensor) error {
	for _, t := range chunk {
		i, done := indexOf(l.planned, t.Name), l.written[t.Name]
		if len(chunk) != len(l.planned) || i < 0 || done+t.Shape[0] > l.planned[i].Shape[0] {
			return fault.Conflict.Errorf("the table was altered during the export; no file was written")
		}
		if _, err := l.file.WriteAt(t.Data, l.starts[t.Name]+int64(done)*int64(len(t.Data)/max(t.Shape[0], 1))); err != nil {
			return err
		}
		l.written[t.Name] += t.Shape[0]
	}
	return nil
}

// finish writes the header. If there were fewer rows or steps than planned, because some had been removed,
// it first closes the gaps. Each column moves towards the start, so that works in place.
func (l *layout) finish() error {
	final := resized(l.planned, func(name string) int { return l.written[name] })
	header, starts := l.place(final)
	slices.SortFunc(final, func(a, b tensor.Tensor) int { return cmp.Compare(starts[a.Name], starts[b.Name]) })
	end := int64(len(header))
	for _, t := range final {
		size, _ := tensor.Spec{DType: t.DType, Shape: t.Shape}.Size()
		if from, to := l.starts[t.Name], starts[t.Name]; from != to {
			if _, err := io.Copy(io.NewOffsetWriter(l.file, to), io.NewSectionReader(l.file, from, int64(size))); err != nil {
				return err
			}
		}
		end += int64(size)
	}
	if err := l.file.Truncate(end); err != nil {
		return err
	}
	_, err := l.file.WriteAt(header, 0)
	return err
}
