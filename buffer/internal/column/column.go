// Package column names the tensors that a table takes and gives, and checks their shapes.
package column

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Batch holds a table's tensors by column. A tensor with no dtype is absent.
type Batch []device.Array

// Has reports whether a column's tensor is present.
func (b Batch) Has(column int) bool { return b[column].DType != 0 }

// Any reports whether any tensor is present.
func (b Batch) Any() bool {
	for column := range b { // by index, since every call runs this and a tensor is large to copy
		if b.Has(column) {
			return true
		}
	}
	return false
}

// The columns of every table, in the order of a reply. The table's fields follow in the order of their names,
// then, if it has episodes, a _future column for each and a _mask column for each, then the _length of each axis
// and the _has of each late field, and last, if it has frames, those of [FrameColumns].
const (
	ID = iota
	Priority
	Stream
	Step
	Position
	Gap
	Group
	Version
	Lease
	Found
	Mask
	Probability
	Weight
	Discount
	Ready
	Mass
	Least
	FirstField
)

var own = [FirstField]Column{
	ID:          scalar("_id", tensor.Int64),
	Priority:    scalar("_priority", tensor.Float32),
	Stream:      scalar("_stream", tensor.Int64),
	Step:        scalar("_step", tensor.Int64),
	Position:    scalar("_position", tensor.Int64),
	Gap:         scalar("_gap", tensor.Bool),
	Group:       scalar("_group", tensor.Int64),
	Version:     scalar("_version", tensor.Int64),
	Lease:       scalar("_lease", tensor.Int64),
	Found:       scalar("_found", tensor.Bool),
	Mask:        scalar("_mask", tensor.Bool),
	Probability: scalar("_probability", tensor.Float32),
	Weight:      scalar("_weight", tensor.Float32),
	Discount:    scalar("_discount", tensor.Float32),
	Ready:       scalar("_ready", tensor.Int64),
	Mass:        scalar("_mass", tensor.Float64),
	Least:       scalar("_least", tensor.Float64),
}

// PlacesRow reports whether a column says where a row lies in its stream.
func PlacesRow(column int) bool { return column >= Stream && column <= Gap }

func scalar(name string, dtype tensor.DType) Column {
	return Column{Name: name, Spec: tensor.Spec{DType: dtype}}
}

// Column is a tensor that a table takes or gives, with the shape that it has for one row, or for one step of a ragged field.
type Column struct {
	Name string
	tensor.Spec
	Role    Role
	Default []byte // the element that fills a field which an append leaves out, or nil. A string's is its whole text

	Axis           string // of a ragged field or a _length
	IsString, Late bool
	// Length and Has are the columns of a ragged field's _length and a late field's _has. Otherwise they are 0.
	Length, Has int
	// Of lists the fields that a _length or a _has is about.
	Of []int
}

// Role is what a field means to the table's episodes and frames. It is a set of bits.
type Role uint8

// The roles.
const (
	Reward Role = 1 << iota
	Terminated
	Truncated
	Next    // an n-step transition takes it from its last step
	Stacked // it is kept as frames

	EndFlag = Terminated | Truncated
)

// List is all of a table's columns.
type List struct {
	All     []Column
	Fields  []Column // those of All from FirstField on that are the table's fields
	ByName  map[string]int
	Frames  FrameColumns
	Extras  int   // the first of the _length and _has columns, which end where Frames begin
	Lengths []int // the _length columns, in the order of the axes' names
	Late    []int // the late fields' columns

	HasDefaults bool // whether any field has one

	groupOf map[string]int // each stacked field's group
}

// NewList returns the columns of a table.
func NewList(definition *schema.Table) *List {
	l, names := &List{All: slices.Clone(own[:]), ByName: map[string]int{}}, definition.FieldNames()
	for _, name := range names {
		field := definition.Fields[name]
		l.All = append(l.All, Column{
			Name: name, Spec: field.Spec, Role: roleOf(definition, name), Default: field.DefaultElement(),
			Axis: field.Ragged, IsString: field.IsString, Late: field.Late,
		})
		l.HasDefaults = l.HasDefaults || field.Default != nil
	}
	if definition.Episodes != nil {
		for _, name := range names {
			l.All = append(l.All, Column{Name: "_future." + name, Spec: definition.Fields[name].Spec})
		}
		for _, name := range names {
			l.All = append(l.All, scalar("_mask."+name, tensor.Bool))
		}
	}
	l.Extras = len(l.All)
	l.addLengths(definition.AxisNames(), len(names))
	l.addHas(len(names))
	l.addFrameColumns(definition)
	l.Fields = l.All[FirstField:][:len(names)]
	for i, c := range l.All {
		l.ByName[c.Name] = i
	}
	return l
}

func (l *List) addLengths(axes []string, fields int) {
	for _, axis := range axes {
		length := scalar(tensor.LengthName(axis), tensor.Int64)
		for field := FirstField; field < FirstField+fields; field++ {
			if l.All[field].Axis == axis {
				l.All[field].Length, length.Of = len(l.All), append(length.Of, field)
			}
		}
		length.Axis = axis
		l.Lengths, l.All = append(l.Lengths, len(l.All)), append(l.All, length)
	}
}

func (l *List) addHas(fields int) {
	for field := FirstField; field < FirstField+fields; field++ {
		if l.All[field].Late {
			has := scalar(tensor.HasName(l.All[field].Name), tensor.Bool)
			l.All[field].Has, has.Of = len(l.All), []int{field}
			l.Late, l.All = append(l.Late, field), append(l.All, has)
		}
	}
}

// IsRagged reports whether a column is a ragged field or a string, whose tensor has its rows' steps end to end.
func (c *Column) IsRagged() bool { return c.Length != 0 }

// IsOptional reports whether an append may leave a field out.
func (c *Column) IsOptional() bool { return c.Default != nil || c.Late }

// IsLength reports whether a column is the _length of an axis.
func (c *Column) IsLength() bool { return c.Of != nil && c.Axis != "" }

// IsHas reports whether a column is the _has of a late field.
func (c *Column) IsHas() bool { return c.Of != nil && c.Axis == "" }

func roleOf(definition *schema.Table, name string) (role Role) {
	if e := definition.Episodes; e != nil {
		for bit, has := range []bool{name == *e.Reward, name == *e.Terminated, name == *e.Truncated, slices.Contains(e.Next, name)} {
			if has {
				role |= 1 << bit
			}
		}
	}
	if slices.ContainsFunc(definition.Frames, func(g schema.FrameGroup) bool { return slices.Contains(g.Fields, name) }) {
		role |= Stacked
	}
	return role
}

// IsField reports whether a column is one of the table's fields.
func (l *List) IsField(column int) bool {
	return column >= FirstField && column < FirstField+len(l.Fields)
}

// Future returns the _future column of a field's column.
func (l *List) Future(column int) int { return column + len(l.Fields) }

// StepMask returns the _mask column of a field's column, which says at which of its steps there is a row.
func (l *List) StepMask(column int) int { return column + 2*len(l.Fields) }

// IsGathered reports whether a result is read from the table's storage, as the fields and the _future columns are.
func (l *List) IsGathered(column int) bool {
	return column >= FirstField && column < min(l.StepMask(FirstField), l.Extras)
}

// WithRole returns the column of the first field that has a role, or -1.
func (l *List) WithRole(role Role) int {
	return slices.IndexFunc(l.All, func(c Column) bool { return c.Role&role != 0 })
}
