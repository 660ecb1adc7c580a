package tensor

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"slices"

	"github.com/go-json-experiment/json/jsontext"
)

// field is the state of a column that has a Form, and so is read one row's value at a time.
// Its data holds only the values that were given, until rowReader.finish fills in the rest.
type field struct {
	Form
	axis  *axis  // nil unless it is ragged
	batch []int  // the axes around the rows' values, within one object; nil until its first value
	given []byte // for each row so far, 1 if it has a value
}

// axis collects the rows' lengths from the fields that share it.
type axis struct {
	name    string
	columns []*column
	lengths []int64 // unknown where no field has a value
}

func (r *rowReader) addField(c *column, form Form) {
	c.field = &field{Form: form}
	c.Shape, c.rank = form.Shape, len(form.Shape) // with these, readValue reads one step
	if form.Axis == "" {
		return
	}
	i := slices.IndexFunc(r.axes, func(a *axis) bool { return a.name == form.Axis })
	if i < 0 {
		i, r.axes = len(r.axes), append(r.axes, &axis{name: form.Axis})
	}
	c.axis = r.axes[i]
	c.axis.columns = append(c.axis.columns, c)
}

// mayLack reports whether a row may leave the column out while others have it.
func (c *column) mayLack() bool {
	if c.field == nil {
		return c.fill != nil
	}
	return (c.Late || c.fill != nil) && len(c.batch) == 0
}

// readField reads an object's member for a column that has a Form.
func (r *rowReader) readField(c *column) error {
	c.rows = r.row + 1
	if c.Late && c.mayLack() && r.tokens.PeekKind() == 'n' {
		return r.skipToken()
	}
	if c.batch == nil {
		c.batch = []int{}
		if !r.stacked || !c.mayLack() {
			c.batch = slices.Repeat([]int{unknown}, r.batchRank(c))
		}
	}
	if err := r.catchUp(c); err != nil {
		return err
	}
	return r.readBatch(c)
}

// batchRank looks ahead, and returns how many of the lists that start the next value are around the rows' values.
// An empty list is a row's value if the field is a ragged one. Otherwise it is a batch of no rows.
func (r *rowReader) batchRank(c *column) int {
	ahead := r.text[r.tokens.InputOffset():]
	first := bytes.TrimLeft(ahead, ":[ \t\r\n")
	rank := bytes.Count(ahead[:len(ahead)-len(first)], []byte("["))
	switch {
	case c.IsString, c.Late && bytes.HasPrefix(first, []byte("null")):
	case bytes.HasPrefix(first, []byte("]")):
		if c.axis != nil {
			rank--
		}
	case c.axis != nil:
		rank -= 1 + c.rank
	default:
		rank -= c.rank
	}
	return min(max(rank, 0), leadingAxes) // a value that is too flat or too deep is refused where it is read
}

// readBatch reads the batch's axes from r.index down to the rows' values.
func (r *rowReader) readBatch(c *column) error {
	depth := len(r.index)
	if depth == len(c.batch) {
		return r.readRowValue(c)
	}
	if r.tokens.PeekKind() != '[' {
		return r.unexpected(c, "an array like the earlier ones")
	}
	length, err := r.readList(func() error { return r.readBatch(c) })
	if err != nil {
		return err
	}
	return r.checkLength(c, &c.batch[depth], length)
}

func (r *rowReader) readRowValue(c *column) (err error) {
	kind, length := r.tokens.PeekKind(), 0
	switch {
	case c.Late && kind == 'n':
		return cmp.Or(r.skipToken(), r.markAbsent(c, 1))
	case c.IsString:
		length, err = r.readString(c)
	case c.axis == nil:
		c.outer = len(r.index)
		err = r.readValue(c)
	case kind != '[':
		err = r.unexpected(c, "an array of any length")
	default:
		c.outer = len(r.index) + 1
		length, err = r.readList(func() error { return r.readValue(c) })
	}
	if err != nil {
		return err
	}
	if c.given = append(c.given, 1); c.axis == nil {
		return nil
	}
	return r.setLength(c, len(c.given)-1, length)
}

// readString adds a string to a column, and returns its length in bytes.
func (r *rowReader) readString(c *column) (int, error) {
	if r.tokens.PeekKind() != '"' {
		return 0, r.unexpected(c, "a string")
	}
	quoted, err := r.tokens.ReadValue()
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok && !errors.Is(err, io.ErrUnexpectedEOF) {
		return 0, r.invalidAt(syntax.ByteOffset, "%s: got a string that is not valid text: %v", element(c.Name, r.index), syntax.Err)
	}
	if err != nil {
		return 0, r.malformed(err)
	}
	text := quoted[1 : len(quoted)-1]
	if bytes.IndexByte(text, '\\') >= 0 {
		r.unquoted, _ = jsontext.AppendUnquote(r.unquoted[:0], quoted) // ReadValue has checked it
		text = r.unquoted
	}
	if err := r.count(len(text)); err != nil {
		return 0, err
	}
	c.grow(len(text))
	return copy(c.Data[len(c.Data)-len(text):], text), nil
}

// catchUp notes the rows before the present one that have left a column out.
func (r *rowReader) catchUp(c *column) error {
	if !c.mayLack() || len(c.given) == r.row {
		return nil
	}
	return r.markAbsent(c, r.row-len(c.given))
}

// markAbsent notes that the next n rows have no value in a column.
func (r *rowReader) markAbsent(c *column, n int) error {
	if err := r.makeUp(c.Name, n, 1); err != nil {
		return err
	}
	c.given = append(c.given, make([]byte, n)...)
	return nil
}

// setLength records a row's length in a column, which the other fields on its axis must agree with.
func (r *rowReader) setLength(c *column, row, length int) error {
	a := c.axis
	if err := r.extend(a, row+1); err != nil {
		return err
	}
	if a.lengths[row] == unknown || a.lengths[row] == int64(length) {
		a.lengths[row] = int64(length)
		return nil
	}
	return r.invalid("%s has the length %d and %q has %d; fields on the axis %q must have one length in each row",
		element(c.Name, r.index), length, a.witness(row, c), a.lengths[row], a.name)
}

// extend gives an axis at least so many rows.
func (r *rowReader) extend(a *axis, rows int) error {
	more := rows - len(a.lengths)
	if more <= 0 {
		return nil
	}
	if err := r.makeUp(a.columns[0].Name, more, Int64.Size()); err != nil {
		return err
	}
	for range more {
		a.lengths = append(a.lengths, unknown)
	}
	return nil
}

// witness returns the name of a field, other than one, from which a row has its length.
func (a *axis) witness(row int, but *column) string {
	for _, c := range a.columns {
		if c != but && row < len(c.given) && c.given[row] == 1 {
			return c.Name
		}
	}
	return a.name // a string's default
}
