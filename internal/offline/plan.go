package offline

import (
	"fmt"
	"math"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// reservedColumns are the arrays that a file may hold besides a table's fields. Those with no dtype are never read.
var reservedColumns = map[string]tensor.DType{
	"_priority": tensor.Float32, "_stream": tensor.Int64, "_step": tensor.Int64, "_position": tensor.Int64, "_gap": tensor.Bool,
	"_id": tensor.Int64, "_probability": 0, "_weight": 0,
}

// plan turns a file's columns into a table's rows.
type plan struct {
	columns    []column
	dtypes     map[string]tensor.DType
	ignored    []string
	streams    *streams // nil unless the table has episodes
	rings      []*ring  // count the file's frames during its check
	streamMask int64    // see newMask
}

// match checks the file's names and shapes against the table's. If the table is shared with other writers, the file's
// streams get new numbers, so that an imported episode is not joined to one of theirs.
func (m Import) match(file *dataset, table *schema.Table, shared bool) (*plan, error) {
	p, episodes := &plan{dtypes: map[string]tensor.DType{}, ignored: []string{}}, table.Episodes != nil
	takes := map[string]bool{
		"_priority": table.HasPriorities(), "_stream": episodes || table.Frames != nil,
		"_step": episodes, "_position": episodes, "_gap": episodes, "_id": episodes,
	}
	for _, c := range file.columns {
		want, isField := table.Fields[c.name]
		dtype, reserved := reservedColumns[c.name]
		// Rows get new ids. That is no news for an export, but another file's _id may be data of its own.
		if c.name == "_id" && len(file.definition) == 0 || c.name != "_id" && reserved && !takes[c.name] {
			p.ignored = append(p.ignored, c.name)
		}
		switch {
		case reserved && !takes[c.name]:
			continue
		case reserved:
			want.DType = dtype
		case !isField:
			return nil, fault.Invalid.Errorf("table %q has no field %q; it has %q", m.Table, c.name, table.FieldNames())
		}
		if !slices.Equal(c.Shape, want.Shape) {
			return nil, fault.Invalid.Errorf("each row of %q has the shape %v, want %v", c.name, c.Shape, want.Shape)
		}
		p.columns, p.dtypes[c.name] = append(p.columns, c), want.DType
	}
	for _, name := range table.FieldNames() {
		if p.dtypes[name] == 0 && table.Fields[name].Default == nil {
			return nil, fault.Invalid.Errorf("the file lacks %q, a field of table %q", name, m.Table)
		}
	}
	single := episodes && p.dtypes["_stream"] == 0
	if single && !m.OneStream {
		return nil, fault.Invalid.Errorf("table %q has episodes, and the file has no _stream; if its rows follow each other in time, import them as one stream", m.Table)
	}
	if shared || single {
		p.streamMask = newMask()
	}
	if episodes {
		source, err := schema.ParseTable(file.definition, unlimited, unlimited)
		p.streams = &streams{single: single, keepStarts: err != nil || crosses(source) == crosses(table), last: map[int64]lastRow{}, counts: map[int64]int64{}}
	}
	return p, nil
}

// crosses reports whether a table's positions go on counting past the end of an episode.
func crosses(table *schema.Table) bool {
	return table.Sequence != nil && table.Sequence.Ends == schema.Cross
}

// check reads the whole file, and calls progress with the number of rows so far. It must come before each.
func (p *plan) check(progress func(end int) error) error {
	err := p.read(func(first int, chunk []tensor.Tensor) error {
		if p.streams != nil {
			p.streams.survey(chunk)
		}
		for _, r := range p.rings {
			r.count(chunk, first, p.streams)
		}
		return progress(first + chunk[0].Shape[0])
	})
	if p.streams != nil {
		p.streams.end()
	}
	return err
}

// each calls use with every chunk as it is to be appended, and the number of rows up to that chunk's end.
func (p *plan) each(use func(end int, chunk []tensor.Tensor) error) error {
	return p.read(func(first int, chunk []tensor.Tensor) error {
		if p.streams != nil {
			chunk = p.streams.mark(chunk, first)
		}
		return use(first+chunk[0].Shape[0], chunk)
	})
}

// read calls use with every chunk, converted for the table, and the number of its first row.
func (p *plan) read(use func(first int, chunk []tensor.Tensor) error) error {
	return eachChunk(p.columns, func(first int, chunk []tensor.Tensor) (err error) {
		rows := chunk[0].Shape[0]
		chunk = slices.Clone(chunk)
		for i, t := range chunk { // by the server's own rules, so this refuses what an append would
			if chunk[i], err = tensor.Convert(t, p.dtypes[t.Name]); err != nil {
				return fmt.Errorf("counting from row %d: %w", first, err)
			}
		}
		if err := checkValues(chunk, first); err != nil {
			return err
		}
		if p.streams != nil && p.streams.single {
			chunk = append(chunk, client.Tensor("_stream", make([]int64, rows), rows))
		}
		streams := valuesOf[int64](chunk, "_stream")
		for i := range streams {
			streams[i] ^= p.streamMask
		}
		return use(first, chunk)
	})
}

func checkValues(chunk []tensor.Tensor, first int) error {
	for i, priority := range valuesOf[float32](chunk, "_priority") {
		if !(priority >= 0 && priority <= math.MaxFloat32) {
			return fault.Invalid.Errorf("row %d has the _priority %v, want one that is finite and not negative", first+i, priority)
		}
	}
	for name, most := range map[string]int64{"_step": math.MaxInt64, "_position": schema.MaxPosition} {
		for i, value := range valuesOf[int64](chunk, name) {
			if value < 0 || value > most {
				return fault.Invalid.Errorf("row %d has the %s %d, want 0 to %d", first+i, name, value, most)
			}
		}
	}
	return nil
}
