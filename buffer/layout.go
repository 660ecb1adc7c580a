package buffer

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Batch holds a table's tensors by column. A tensor with no dtype is absent.
type Batch []device.Array

// Any reports whether any tensor is present.
func (b Batch) Any() bool { return slices.ContainsFunc(b, present) }

func present(a device.Array) bool { return a.DType != 0 }

// StreamColumn is the column of _stream.
const StreamColumn = colStream

// Column is a tensor that a table takes or gives, with the shape that it has for one row.
type Column struct {
	Name string
	tensor.Spec
}

// The columns of every table. Its fields follow in the order of their names, and then, if it has
// episodes, a _future column for each.
const (
	colID = iota
	colPriority
	colStream
	colFound
	colMask
	colProbability
	colWeight
	colDiscount
	colReady
	colMass
	colLeast
	firstField
)

var ownColumns = [firstField]Column{
	colID:          {"_id", tensor.Spec{DType: tensor.Int64}},
	colPriority:    {"_priority", tensor.Spec{DType: tensor.Float32}},
	colStream:      {"_stream", tensor.Spec{DType: tensor.Int64}},
	colFound:       {"_found", tensor.Spec{DType: tensor.Bool}},
	colMask:        {"_mask", tensor.Spec{DType: tensor.Bool}},
	colProbability: {"_probability", tensor.Spec{DType: tensor.Float32}},
	colWeight:      {"_weight", tensor.Spec{DType: tensor.Float32}},
	colDiscount:    {"_discount", tensor.Spec{DType: tensor.Float32}},
	colReady:       {"_ready", tensor.Spec{DType: tensor.Int64}},
	colMass:        {"_mass", tensor.Spec{DType: tensor.Float64}},
	colLeast:       {"_least", tensor.Spec{DType: tensor.Float64}},
}

// layout says where each field lies. All fields of a row are side by side, so that a small row
// costs few cache misses.
type layout struct {
	columns []Column
	byName  map[string]int
	fields  []field // in the order of their columns
	stride  int
}

type field struct {
	column        int
	offset, width int
	stack         int // its place among the fields that are kept as frames, or -1
	role          role
}

// role is what a field means to episodes.
type role uint8

const (
	isReward role = 1 << iota
	isTerminated
	isTruncated
	isNext

	isEndFlag = isTerminated | isTruncated
)

func newLayout(definition *schema.Table) layout {
	l := layout{columns: slices.Clone(ownColumns[:]), byName: map[string]int{}}
	names := definition.FieldNames()
	for _, name := range names {
		f := field{column: len(l.columns), stack: -1, role: roleOf(definition.Episodes, name)}
		f.width, _ = definition.Fields[name].Size()
		if definition.Frames != nil {
			f.stack = slices.Index(definition.Frames.Fields, name)
		}
		l.fields, l.columns = append(l.fields, f), append(l.columns, Column{name, definition.Fields[name]})
	}
	if definition.Episodes != nil {
		for _, name := range names {
			l.columns = append(l.columns, Column{"_future." + name, definition.Fields[name]})
		}
	}
	for i, column := range l.columns {
		l.byName[column.Name] = i
	}
	l.place()
	return l
}

func roleOf(e *schema.Episodes, name string) (r role) {
	if e == nil {
		return 0
	}
	for i, has := range []bool{name == *e.Reward, name == *e.Terminated, name == *e.Truncated, slices.Contains(e.Next, name)} {
		if has {
			r |= 1 << i
		}
	}
	return r
}

// place orders the fields by the alignment that their widths allow, which aligns all without gaps,
// and pads the row to a rounder size where that costs at most a sixth more.
func (l *layout) place() {
	var stored []*field
	for i := range l.fields {
		if l.fields[i].stack < 0 {
			stored = append(stored, &l.fields[i])
		}
	}
	if len(stored) == 0 {
		return
	}
	alignment := func(f *field) int { return min(f.width&-f.width, cacheLine) }
	slices.SortStableFunc(stored, func(a, b *field) int { return cmp.Compare(alignment(b), alignment(a)) })
	width, least := 0, 1
	for _, f := range stored {
		f.offset, width = width, width+f.width
		least = max(least, l.columns[f.column].DType.Size())
	}
	unit := cacheLine
	for unit > least && roundUp(width, unit) > width+width/6 {
		unit /= 2
	}
	l.stride = roundUp(width, unit)
}

// Columns returns the table's columns, which must not be changed.
func (t *Table) Columns() []Column { return t.columns }

// ringColumn pairs a field that is kept in the rows' ring with a batch.
func (t *Table) ringColumn(f *field, slots []int32, batch device.Span) device.Column {
	return device.Column{Ring: t.ring.Slice(f.offset, t.ring.Size), Stride: t.stride, Width: f.width, Slots: slots, Batch: batch}
}
