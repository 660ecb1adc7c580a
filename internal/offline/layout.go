package offline

import (
	"io"
	"maps"
	"os"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// layout says where the columns of an export lie in its safetensors file.
type layout struct {
	rows    int
	header  []byte
	offsets map[string]int // from the end of the header
}

// newLayout lays out this many rows of a batch's tensors.
func newLayout(like client.Batch, rows int, definition *schema.Table) layout {
	tensors := slices.Clone(like.Tensors)
	for i, t := range tensors {
		tensors[i].Shape = append([]int{rows}, t.Shape[1:]...)
	}
	header, offsets := tensor.EncodeSafetensorsHeader(tensors, map[string]string{definitionKey: string(schema.Encode(definition))})
	return layout{rows, header, offsets}
}

func (l layout) start(name string) int64 { return int64(len(l.header) + l.offsets[name]) }

// finish writes the header of a file whose columns have been written. If there were fewer rows than planned,
// because some had been removed, it first closes the gaps. Each column moves towards the start, so that works in place.
func (l layout) finish(file *os.File, like client.Batch, rows int, definition *schema.Table) error {
	final := newLayout(like, rows, definition)
	if rows < l.rows {
		widths := map[string]int{}
		for _, t := range like.Tensors {
			widths[t.Name] = len(t.Data) / t.Shape[0]
		}
		var end int64
		for _, name := range slices.SortedFunc(maps.Keys(widths), func(a, b string) int { return l.offsets[a] - l.offsets[b] }) {
			size := int64(rows * widths[name])
			if _, err := io.Copy(io.NewOffsetWriter(file, final.start(name)), io.NewSectionReader(file, l.start(name), size)); err != nil {
				return err
			}
			end = final.start(name) + size
		}
		if err := file.Truncate(end); err != nil {
			return err
		}
	}
	_, err := file.WriteAt(final.header, 0)
	return err
}
