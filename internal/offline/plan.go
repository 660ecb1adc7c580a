package offline

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// reservedColumns are the arrays that a file may hold besides a table's fields. Those with no dtype are never read.
var reservedColumns = map[string]tensor.DType{
	"_priority": tensor.Float32, "_stream": tensor.Int64, "_step": tensor.Int64, "_position": tensor.Int64, "_gap": tensor.Bool,
	"_id": tensor.Int64, "_group": tensor.Int64, "_version": tensor.Int64, "_probability": 0, "_weight": 0, "_lease": 0,
}

// reservedType is reservedColumns with every _has.FIELD.
func reservedType(name string) (dtype tensor.DType, reserved bool) {
	if strings.HasPrefix(name, tensor.HasName("")) {
		return tensor.Bool, true
	}
	dtype, reserved = reservedColumns[name]
	return dtype, reserved
}

// plan turns a file's columns into a table's rows.
type plan struct {
	table      *schema.Table
	total      int // of rows
	columns    []column
	dtypes     map[string]tensor.DType
	ignored    []string
	streams    *streams       // nil unless the table has episodes
	groups     *groups        // nil unless it has groups
	rings      []*ring        // count the file's frames during its check
	steps      map[string]int // the file's on each axis, after its check
	streamMask int64          // see newMask
	undoable   bool           // whether removing the rows would leave an existing table as it was
	unbounded  bool           // whether a new table is to be filled without its max_open
}

// match checks the file's names and shapes against the table's. If the table is shared with other writers, the file's
// streams get new numbers, so that an imported episode is not joined to one of theirs.
func (m Import) match(file *dataset, table *schema.Table, shared bool) (p *plan, err error) {
	p = &plan{table: table, dtypes: map[string]tensor.DType{}, ignored: []string{}, steps: map[string]int{}}
	if p.total, err = file.arrange(table); err != nil {
		return nil, err
	}
	if err := m.matchColumns(p, file); err != nil {
		return nil, err
	}
	for _, name := range table.FieldNames() {
		field, marked := table.Fields[name], p.dtypes[tensor.HasName(name)] != 0
		if p.dtypes[name] == 0 && (marked || field.Default == nil && !field.Late) {
			return nil, fault.Invalid.Errorf("the file lacks %q, a field of table %q", name, m.Table)
		}
		if p.dtypes[name] == 0 && field.IsString {
			p.steps[name] = p.total * len(field.DefaultElement())
		}
	}
	if table.Groups != nil {
		if p.groups = (&groups{Groups: table.Groups, byID: map[int64]*group{}}); p.dtypes["_group"] == 0 {
			return nil, fault.Invalid.Errorf("table %q has groups, and the file has no _group to say which rows belong together", m.Table)
		}
	}
	episodes := table.Episodes != nil
	single := episodes && p.dtypes["_stream"] == 0
	if single && !m.OneStream {
		return nil, fault.Invalid.Errorf("table %q has episodes, and the file has no _stream; if its rows follow each other in time, import them as one stream", m.Table)
	}
	if shared || single {
		p.streamMask = newMask()
	}
	if episodes {
		source, err := schema.ParseTable(file.definition, unlimited, unlimited)
		p.streams = &streams{single: single, keepStarts: err != nil || source.Crosses() == table.Crosses(), last: map[int64]lastRow{}, counts: map[int64]int64{}}
		if !file.has("_position") || !p.streams.keepStarts { // otherwise the positions show where episodes start
			p.endAt(file.ends)
		}
	}
	return p, nil
}

// endAt reads these end flags too, if they have one value for each row, and makes a gap wherever one is set.
func (p *plan) endAt(flags []column) {
	for _, c := range flags {
		if c.rows == p.total && !slices.ContainsFunc(c.Shape, func(length int) bool { return length != 1 }) {
			p.columns, p.dtypes[c.name] = append(p.columns, c), tensor.Bool
			p.streams.ends = append(p.streams.ends, c.name)
		}
	}
}

// matchColumns chooses the columns to read, and their dtypes.
func (m Import) matchColumns(p *plan, file *dataset) error {
	table := p.table
	episodes, grouped := table.Episodes != nil, table.Groups != nil
	takes := map[string]bool{
		"_priority": table.HasPriorities(), "_stream": episodes || table.Frames != nil,
		"_step": episodes, "_position": episodes, "_gap": episodes, "_id": episodes, "_group": grouped, "_version": grouped,
	}
	for name := range table.Fields {
		takes[tensor.HasName(name)] = true
	}
	for _, c := range file.columns {
		want, isField := table.Fields[c.name]
		dtype, reserved := reservedType(c.name)
		axis, isLength := strings.CutPrefix(c.name, tensor.LengthName(""))
		// Rows get new ids. That is no news for an export, but another file's _id may be data of its own.
		if c.name == "_id" && len(file.definition) == 0 || c.name != "_id" && reserved && !takes[c.name] {
			p.ignored = append(p.ignored, c.name)
		}
		switch {
		case reserved && !takes[c.name]:
			continue
		case reserved:
			want.DType = dtype
		case isLength && file.has(axis) && table.Fields[axis].DType == 0:
			continue // the array that has these lengths is refused below, by its own name
		case isLength && table.Ragged[axis].Capacity == nil:
			return fault.Invalid.Errorf("the file has %s, and table %q has no axis %q; it has %q", c.name, m.Table, axis, table.AxisNames())
		case isLength:
			want.DType = tensor.Int64
		case !isField:
			return fault.Invalid.Errorf("table %q has no field %q; it has %q; name the arrays to import with fields", m.Table, c.name, table.FieldNames())
		}
		if !slices.Equal(c.Shape, want.Shape) {
			return fault.Invalid.Errorf("each row of %q has the shape %v, want %v", c.name, c.Shape, want.Shape)
		}
		p.columns, p.dtypes[c.name] = append(p.columns, c), want.DType
	}
	return nil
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
		for axis := range p.table.Ragged {
			p.steps[axis] += sum(valuesOf[int64](chunk, tensor.LengthName(axis)))
		}
		if p.groups != nil {
			if err := p.groups.survey(chunk, first); err != nil {
				return err
			}
		}
		return progress(first + chunk[0].Shape[0])
	})
	if p.groups != nil {
		p.groups.end()
	}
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
		if err := cmp.Or(p.checkNumbers(chunk, first), p.checkFields(chunk, first)); err != nil {
			return err
		}
		chunk = slices.DeleteFunc(chunk, func(t tensor.Tensor) bool {
			name, isMark := strings.CutPrefix(t.Name, tensor.HasName(""))
			return isMark && !p.table.Fields[name].Late // checkFields has seen that every row has it
		})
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
