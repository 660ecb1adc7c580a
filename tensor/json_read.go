package tensor

import (
	"bytes"
	"errors"
	"io"
	"math"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/textfile"
)

// JSON decodes a body in which each tensor is nested arrays, and nested objects flatten with dots.
//
// One object gives the shapes as written. An array of objects, or several objects, are rows: they
// are stacked on a new first axis. An empty body, or an array of no rows, holds no tensors.
// The result shares no memory with body.
//
// A field whose Form has an axis comes back with its values end to end, beside _length.AXIS, which the body may also give.
// In one object, its [] is no rows if every tensor is [], and otherwise the empty value of one row.
// A late field that only some rows give comes back with zeros for the others, beside _has.FIELD.
func (d Decoder) JSON(body []byte) ([]Tensor, error) {
	if looksLikeSafetensors(body) {
		return nil, fault.Malformed.Errorf("the body is read as JSON but looks like safetensors; give it the content type application/x-safetensors")
	}
	text, err := textfile.Decode(body)
	if err != nil {
		return nil, fault.Malformed.Errorf("the body is not text: %w", err)
	}
	r := &rowReader{parser: newParser(d, text), byName: map[string]*column{}}
	if err := r.readAll(); err != nil {
		return nil, err
	}
	return r.finish()
}

// rowReader reads objects into one column for each flattened name.
type rowReader struct {
	*parser
	columns []*column
	byName  map[string]*column
	name    []byte // of the value being read

	axes     []*axis
	made     []Tensor // those that the body implies
	unquoted []byte   // the last string that had escapes
}

func (r *rowReader) readAll() error {
	for {
		var err error
		switch r.tokens.PeekKind() {
		case '[':
			err = r.readArray()
		case 0: // the end of the text, or a syntax error
			if _, err = r.tokens.ReadToken(); errors.Is(err, io.EOF) {
				return nil
			}
			return r.malformed(err)
		default:
			r.stacked = r.stacked || r.row > 0
			err = r.readRow()
		}
		if err != nil {
			return err
		}
	}
}

func (r *rowReader) readArray() error {
	r.stacked = true
	if err := r.open(); err != nil {
		return err
	}
	for r.tokens.PeekKind() != ']' {
		if err := r.readRow(); err != nil {
			return err
		}
	}
	return r.skipToken()
}

func (r *rowReader) readRow() error {
	if r.tokens.PeekKind() != '{' {
		got, err := r.describeNext()
		if err != nil {
			return err
		}
		return r.invalid("got %s, want an object of named tensors", got)
	}
	r.name = r.name[:0]
	if err := r.readObject(); err != nil {
		return err
	}
	for _, c := range r.columns {
		if c.rows > r.row {
			continue
		}
		if !c.mayLack() {
			return r.invalid("tensor %q is missing, but earlier rows have it", c.Name)
		}
		if c.field != nil {
			continue // finish fills it in, since a later field may give its length
		}
		if err := r.addDefaults(c, c.rows, 1); err != nil {
			return err
		}
	}
	r.row++
	return nil
}

// addDefaults puts some rows of its default into a column that has at least one row, before the row at.
func (r *rowReader) addDefaults(c *column, at, rows int) error {
	width := len(c.Data) / c.rows
	if err := r.makeUp(c.Name, rows, width); err != nil {
		return err
	}
	size := rows * width
	c.grow(size)
	room := c.Data[at*width:]
	copy(room[size:], room)
	elem.Repeat(room[:size], c.fill)
	c.rows, c.count = c.rows+rows, len(c.Data)/c.DType.Size()
	return nil
}

// makeUp counts memory that the body's text does not spell out, before it is taken: n values of width bytes.
func (r *rowReader) makeUp(name string, n, width int) error {
	size, ok := Spec{DType: Uint8, Shape: []int{n, width}}.Size()
	if !ok || size > math.MaxInt-r.decoded {
		return fault.TooLarge.Errorf("%d values of tensor %q are too large", n, name)
	}
	if err := r.count(size); err != nil || r.Reserve == nil {
		return err
	}
	return r.Reserve(size)
}

// readObject reads an object whose keys follow the prefix in r.name.
func (r *rowReader) readObject() error {
	if err := r.open(); err != nil {
		return err
	}
	prefix := len(r.name)
	if prefix > 0 && r.tokens.PeekKind() == '}' && !partlyIgnored(r.Ignore, r.name[:prefix-1]) {
		return r.invalid("%q is an empty object, want a tensor or an object of tensors", r.name[:prefix-1])
	}
	for r.tokens.PeekKind() != '}' {
		key, err := r.tokens.ReadValue()
		if err == nil {
			r.name, err = jsontext.AppendUnquote(r.name[:prefix], key)
		}
		if err != nil {
			return r.malformed(err)
		}
		if err := r.readMember(); err != nil {
			return err
		}
	}
	return r.skipToken()
}

func (r *rowReader) readMember() error {
	if ignored(r.Ignore, r.name) {
		return r.skipValue()
	}
	switch r.tokens.PeekKind() {
	case 0: // a syntax error, which reading the token reports
		return r.skipToken()
	case '{':
		r.name = append(r.name, '.')
		return r.readObject()
	}
	c, known := r.byName[string(r.name)]
	if !known {
		var err error
		if c, err = r.addColumn(string(r.name)); err != nil {
			return err
		}
	}
	if c.rows > r.row {
		return r.invalid("tensor %q is given twice", c.Name)
	}
	if c.field != nil {
		return r.readField(c)
	}
	c.rows++
	if err := r.readValue(c); err != nil || known || r.row == 0 {
		return err
	}
	return r.addDefaults(c, 0, r.row)
}

func (r *rowReader) addColumn(name string) (*column, error) {
	dtype, err := r.DTypeOf(name)
	if err != nil {
		return nil, err
	}
	c := newColumn(name, dtype)
	if r.DefaultOf != nil {
		c.fill = r.DefaultOf(name)
	}
	if r.FormOf != nil {
		if form := r.FormOf(name); form.Axis != "" || form.Late {
			r.addField(c, form)
		}
	}
	if r.row > 0 && !c.mayLack() {
		return nil, r.invalid("tensor %q is here, but earlier rows lack it", name)
	}
	if err := r.Limits.checkCount(len(r.columns) + 1); err != nil {
		return nil, err
	}
	r.columns, r.byName[name] = append(r.columns, c), c
	return c, nil
}

// ParseLiteral reads one JSON value as a tensor. With no dtype it infers one from the text:
// float32 if a number has a point or an exponent, bool if all are true or false, and otherwise int64.
func ParseLiteral(name string, text []byte, dtype DType) (Tensor, error) {
	if dtype == 0 {
		dtype = writtenDType(text)
	}
	// The caller checks the rank, so here only the limit on nesting applies.
	p := newParser(Decoder{Limits: Limits{Rank: Limits{}.withDefaults().Depth}}, text)
	p.literal = true
	c := newColumn(name, dtype)
	if err := p.readValue(c); err != nil {
		return Tensor{}, err
	}
	if _, err := p.tokens.ReadToken(); !errors.Is(err, io.EOF) {
		return Tensor{}, fault.Malformed.Errorf("%s: more text follows the value", element(name, nil))
	}
	return c.Tensor, nil
}

// writtenDType infers a dtype for ParseLiteral. A string means a float, since only NaN and the infinities are strings.
func writtenDType(text []byte) DType {
	dtype := Float32 // of an empty list
	tokens := jsontext.NewDecoder(bytes.NewBuffer(text))
	for {
		token, err := tokens.ReadToken()
		switch kind := token.Kind(); {
		case err != nil:
			return dtype
		case kind == '"', kind == '0' && bytes.ContainsAny([]byte(token.String()), ".eE"):
			return Float32
		case kind == '0':
			dtype = Int64
		case (kind == 't' || kind == 'f') && dtype != Int64:
			dtype = Bool
		}
	}
}
