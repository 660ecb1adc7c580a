package tensor

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

const unknown = -1

// column is a tensor that is being read. Its first value sets the shape that later ones must have.
type column struct {
	Tensor
	rank  int // unknown until the first element or empty array
	count int // elements so far
	rows  int // that have given it a value

	fill []byte // the element of rows that give none, or nil

	*field     // nil for a plain tensor
	outer  int // how many axes of the parser's index come before those of Shape
}

// why says where the shape that a value must have comes from, for errors.
func (c *column) why() string {
	if c.field == nil {
		return " like the earlier ones"
	}
	return fmt.Sprintf(", since the field's shape is %v", c.Form.Shape)
}

func newColumn(name string, dtype DType) *column {
	return &column{Tensor: Tensor{Name: name, DType: dtype, Shape: []int{}}, rank: unknown}
}

// grow adds size bytes to the end of the data.
func (c *column) grow(size int) {
	if size += len(c.Data); size > cap(c.Data) {
		c.Data = append(elem.Make(max(2*cap(c.Data), size, 64))[:0], c.Data...)
	}
	c.Data = c.Data[:size]
}

func (c *column) push(word uint64) {
	c.grow(c.DType.Size())
	c.DType.store(c.Data, c.count, word)
	c.count++
}

// parser reads JSON values into columns, and tracks its position for error messages.
type parser struct {
	Decoder
	text    []byte
	tokens  *jsontext.Decoder
	decoded int   // bytes, in all columns
	index   []int // within the value being read
	row     int
	stacked bool // the body is known to be rows
	literal bool // the text was cut from a larger document, so errors give no line
}

func newParser(d Decoder, text []byte) *parser {
	d.Limits = d.Limits.withDefaults()
	// Duplicate names are detected after flattening, which also catches "a.b" beside "a": {"b"}.
	return &parser{Decoder: d, text: text, tokens: jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowDuplicateNames(true))}
}

// readValue reads an array or an element at p.index, and checks it against the shape that c has so far.
func (p *parser) readValue(c *column) error {
	axis, kind := len(p.index)-c.outer, p.tokens.PeekKind()
	if kind == '[' && (c.rank == unknown || axis < c.rank) {
		return p.readAxis(c, axis)
	}
	if c.rank == unknown {
		c.rank = axis
	}
	switch {
	case axis < c.rank:
		return p.unexpected(c, fmt.Sprintf("an array of %d%s", c.Shape[axis], c.why()))
	case kind == '[':
		return p.unexpected(c, "a single value"+c.why())
	case kind == '{':
		return p.unexpected(c, c.DType.domain())
	}
	return p.readElement(c, kind)
}

// readAxis reads one array. The first array on an axis sets that axis's length.
func (p *parser) readAxis(c *column, axis int) error {
	if axis == len(c.Shape) {
		if err := p.Limits.checkRank(c.Name, axis+1); err != nil {
			return err
		}
		c.Shape = append(c.Shape, unknown)
	}
	length, err := p.readList(func() error { return p.readValue(c) })
	if err != nil {
		return err
	}
	if c.rank == unknown {
		c.rank = axis + 1
	}
	if c.field != nil && length != c.Shape[axis] {
		return p.invalid("%s: got an array of %d, want %d%s", element(c.Name, p.index), length, c.Shape[axis], c.why())
	}
	return p.checkLength(c, &c.Shape[axis], length)
}

// readList reads an array, with each item's place at the end of p.index, and returns its length.
func (p *parser) readList(readItem func() error) (int, error) {
	if err := p.open(); err != nil {
		return 0, err
	}
	depth := len(p.index)
	for p.index = append(p.index, 0); p.tokens.PeekKind() != ']'; p.index[depth]++ {
		if err := readItem(); err != nil {
			return 0, err
		}
	}
	length := p.index[depth]
	p.index = p.index[:depth]
	return length, p.skipToken()
}

// checkLength compares the array that was just read with the earlier ones on its axis. The first sets *want.
func (p *parser) checkLength(c *column, want *int, length int) error {
	if *want == unknown {
		*want = length
	}
	if length != *want {
		return p.invalid("%s: got an array of %d, want %d like the earlier ones", element(c.Name, p.index), length, *want)
	}
	return nil
}

// count adds to the bytes that have been decoded.
func (p *parser) count(size int) error {
	p.decoded += size
	return p.checkBytes(p.decoded)
}

func (p *parser) readElement(c *column, kind jsontext.Kind) error {
	text, err := p.tokens.ReadValue()
	if err != nil {
		return p.malformed(err)
	}
	word, fits := uint64(0), false
	switch kind {
	case '0':
		word, fits = c.DType.fromNumber(text)
	case 'f', 't':
		if err := CheckBools(c.Name, c.DType); err != nil {
			return err
		}
		if fits = true; kind == 't' {
			word, fits = c.DType.fromInteger(integer{magnitude: 1})
		}
	case '"':
		if x, ok := nonFinite[string(text[1:len(text)-1])]; ok {
			word, fits = c.DType.fromFloat(x)
		}
	}
	if !fits {
		return p.invalid("%s: got %s, want %s", element(c.Name, p.index), describe(text), c.DType.domain())
	}
	if err := p.count(c.DType.Size()); err != nil {
		return err
	}
	c.push(word)
	return nil
}

var nonFinite = map[string]float64{"NaN": math.NaN(), "Infinity": math.Inf(1), "-Infinity": math.Inf(-1)}

// open enters an array or an object.
func (p *parser) open() error {
	if p.tokens.StackDepth() >= p.Limits.Depth {
		return fault.TooLarge.Errorf("the JSON nests deeper than the limit of %d%s", p.Limits.Depth, p.place(p.tokens.InputOffset()))
	}
	return p.skipToken()
}

func (p *parser) skipToken() error {
	if _, err := p.tokens.ReadToken(); err != nil {
		return p.malformed(err)
	}
	return nil
}

// skipValue reads past any one value. The tokenizer's own SkipValue would not keep to the limit on nesting.
func (p *parser) skipValue() error {
	for outer := p.tokens.StackDepth(); ; {
		var err error
		if kind := p.tokens.PeekKind(); kind == '[' || kind == '{' {
			err = p.open()
		} else {
			err = p.skipToken()
		}
		if err != nil || p.tokens.StackDepth() == outer {
			return err
		}
	}
}

// unexpected returns the error for a next value that is not what c wants.
func (p *parser) unexpected(c *column, want string) error {
	got, err := p.describeNext()
	if err != nil {
		return err
	}
	return p.invalid("%s: got %s, want %s", element(c.Name, p.index), got, want)
}

// describeNext consumes the start of an unexpected value, and describes it for an error.
func (p *parser) describeNext() (string, error) {
	switch p.tokens.PeekKind() {
	case '[':
		return "an array", p.skipToken()
	case '{':
		return "an object", p.skipToken()
	}
	text, err := p.tokens.ReadValue()
	if err != nil {
		return "", p.malformed(err)
	}
	return describe(text), nil
}

func describe(text jsontext.Value) string {
	shown := fmt.Sprintf("%.40s", []byte(text))
	if len(shown) < len(text) {
		shown += "..."
	}
	if text.Kind() == '"' {
		return "the string " + shown
	}
	return shown
}

// invalid returns an error about the token that was read last, with its row and its place in the text.
func (p *parser) invalid(format string, args ...any) error {
	return p.invalidAt(p.tokens.InputOffset()-1, format, args...)
}

func (p *parser) invalidAt(offset int64, format string, args ...any) error {
	row := ""
	if p.stacked {
		row = fmt.Sprintf("row %d: ", p.row)
	}
	return fault.Invalid.Errorf("%s%s%s", row, fmt.Sprintf(format, args...), p.place(offset))
}

// malformed explains the tokenizer's error.
func (p *parser) malformed(err error) error {
	offset := p.tokens.InputOffset()
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		offset, err = min(syntax.ByteOffset, int64(len(p.text))), syntax.Err
	}
	switch bare := fault.BareNonFinite(p.text[offset:]); {
	case bare != nil:
		err = bare
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, io.EOF):
		err = errors.New("the text ends in the middle of a value")
	}
	return fault.Malformed.Errorf("malformed JSON%s: %w", p.place(offset), err)
}

func (p *parser) place(offset int64) string {
	if p.literal {
		return ""
	}
	before := p.text[:offset]
	return fmt.Sprintf(" (line %d, column %d)", bytes.Count(before, []byte("\n"))+1, len(before)-bytes.LastIndexByte(before, '\n'))
}
