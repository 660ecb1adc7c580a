package offline

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// reservedColumns are the arrays that a file may hold besides a table's fields. Those with no dtype are never appended.
var reservedColumns = map[string]tensor.DType{"_priority": tensor.Float32, "_stream": tensor.Int64, "_id": 0, "_probability": 0, "_weight": 0}

// plan turns a file's columns into a table's rows.
type plan struct {
	columns    []column
	dtypes     map[string]tensor.DType
	ignored    []string
	addStream  bool  // the file has no _stream, and its rows form one stream
	streamMask int64 // is xored into each _stream, which renumbers the streams and keeps them distinct
}

// match checks the file's names and shapes against the table's. If the table already holds rows, the file's streams
// get new numbers, so that an imported episode does not continue one that is there.
func (m Import) match(file *dataset, table *schema.Table, occupied bool) (*plan, error) {
	p := &plan{dtypes: map[string]tensor.DType{}, ignored: []string{}}
	takes := map[string]bool{"_priority": table.Sampler.HasPriorities(), "_stream": table.Episodes != nil || table.Frames != nil}
	for _, c := range file.columns {
		want, isField := table.Fields[c.name]
		switch dtype, reserved := reservedColumns[c.name]; {
		case reserved && !takes[c.name]:
			if dtype != 0 {
				p.ignored = append(p.ignored, c.name)
			}
			continue
		case reserved:
			want = tensor.Spec{DType: dtype}
		case !isField:
			return nil, fault.Invalid.Errorf("table %q has no field %q; it has %q", m.Table, c.name, table.FieldNames())
		}
		if !slices.Equal(c.Shape, want.Shape) {
			return nil, fault.Invalid.Errorf("each row of %q has the shape %v, want %v", c.name, c.Shape, want.Shape)
		}
		p.columns, p.dtypes[c.name] = append(p.columns, c), want.DType
	}
	for _, name := range table.FieldNames() {
		if p.dtypes[name] == 0 {
			return nil, fault.Invalid.Errorf("the file lacks %q, a field of table %q", name, m.Table)
		}
	}
	if p.addStream = table.Episodes != nil && p.dtypes["_stream"] == 0; p.addStream && !m.OneStream {
		return nil, fault.Invalid.Errorf("table %q has episodes, and the file has no _stream; if its rows follow each other in time, import them as one stream", m.Table)
	}
	if occupied || p.addStream {
		p.streamMask = 1 + rand.Int64N(1<<62-1)
	}
	return p, nil
}

// each calls use with every chunk, converted for the table, and the number of rows up to that chunk's end.
func (p *plan) each(use func(end int, chunk []tensor.Tensor) error) error {
	return eachChunk(p.columns, func(first int, chunk []tensor.Tensor) (err error) {
		rows := chunk[0].Shape[0]
		chunk = slices.Clone(chunk)
		for i, t := range chunk { // by the server's own rules, so this refuses what an append would
			if chunk[i], err = tensor.Convert(t, p.dtypes[t.Name]); err != nil {
				return fmt.Errorf("counting from row %d: %w", first, err)
			}
		}
		if p.addStream {
			chunk = append(chunk, client.Tensor("_stream", make([]int64, rows), rows))
		}
		for _, t := range chunk {
			switch t.Name {
			case "_stream":
				streams := elem.View[int64](t.Data)
				for i := range streams {
					streams[i] ^= p.streamMask
				}
			case "_priority":
				for i, priority := range elem.View[float32](t.Data) {
					if !(priority >= 0 && priority <= math.MaxFloat32) {
						return fault.Invalid.Errorf("row %d has the _priority %v, want one that is finite and not negative", first+i, priority)
					}
				}
			}
		}
		return use(first+rows, chunk)
	})
}
