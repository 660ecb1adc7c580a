package tensor

import (
	"bytes"
	"io"
	"math"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

const flushBytes = 32 << 10

// WriteJSON writes one object, with each tensor as nested arrays under its whole name, and a newline.
//
// A float has the fewest digits that read back as the same float64 or, for narrower dtypes, float32,
// and always a point or an exponent. "NaN", "Infinity" and "-Infinity" are strings.
func WriteJSON(w io.Writer, tensors []Tensor) error { return WriteRaggedJSON(w, tensors, nil) }

// WriteRaggedJSON is WriteJSON as a table's routes write it. Each row of a field whose Form has an axis is a list or a string,
// and these nest as the tensor _length.AXIS does, which must be among the tensors. formOf may be nil.
func WriteRaggedJSON(w io.Writer, tensors []Tensor, formOf func(name string) Form) error {
	out := jsonWriter{w: w, text: append(make([]byte, 0, 512), '{')}
	for i, t := range tensors {
		if i > 0 {
			out.text = append(out.text, ',')
		}
		out.text = append(appendName(out.text, t.Name), ':')
		var form Form
		if formOf != nil {
			form = formOf(t.Name)
		}
		if err := out.writeTensor(&t, form, tensors); err != nil {
			return err
		}
	}
	out.text = append(out.text, "}\n"...)
	return out.flush()
}

type jsonWriter struct {
	w    io.Writer
	text []byte
}

func (out *jsonWriter) writeTensor(t *Tensor, form Form, batch []Tensor) error {
	next := 0
	writeElement := func() error {
		out.text = t.DType.appendJSON(out.text, t.DType.load(t.Data, next))
		next++
		return out.flushIfFull()
	}
	if form.Axis == "" {
		return out.nest(t.Shape, writeElement)
	}
	rows, err := FindRagged(batch, t.Name, form.Axis)
	if err != nil {
		return err
	}
	row, shape := -1, slices.Clone(t.Shape)
	return out.nest(rows.Lengths.Shape, func() error {
		if row++; form.IsString {
			return out.writeString(rows.bytes(row))
		}
		shape[0] = rows.length(row)
		return out.nest(shape, writeElement)
	})
}

// nest writes nested arrays of a shape, with an item in each place.
func (out *jsonWriter) nest(shape []int, writeItem func() error) error {
	if len(shape) == 0 {
		return writeItem()
	}
	out.text = append(out.text, '[')
	for i := range shape[0] {
		if i > 0 {
			out.text = append(out.text, ',')
		}
		if err := out.nest(shape[1:], writeItem); err != nil {
			return err
		}
	}
	out.text = append(out.text, ']')
	return out.flushIfFull()
}

// writeString quotes a long string in pieces, since escapes can make it six times as long. It drops each piece's own quotes.
func (out *jsonWriter) writeString(s []byte) error {
	out.text = append(out.text, '"')
	for len(s) > 0 {
		end := min(len(s), flushBytes)
		for more := 1; more < utf8.UTFMax && end < len(s) && !utf8.RuneStart(s[end]); more++ {
			end++
		}
		start := len(out.text)
		out.text, _ = jsontext.AppendQuote(out.text, s[:end]) // the only error reports that invalid UTF-8 was replaced
		out.text, s = slices.Delete(out.text[:len(out.text)-1], start, start+1), s[end:]
		if err := out.flushIfFull(); err != nil {
			return err
		}
	}
	out.text = append(out.text, '"')
	return out.flushIfFull()
}

func (out *jsonWriter) flushIfFull() error {
	if len(out.text) < flushBytes {
		return nil
	}
	return out.flush()
}

func (out *jsonWriter) flush() error {
	_, err := out.w.Write(out.text)
	out.text = out.text[:0]
	return err
}

func appendName(text []byte, name string) []byte {
	text, _ = jsontext.AppendQuote(text, name) // the only error reports that invalid UTF-8 was replaced
	return text
}

// appendJSON appends the element that has the given bits.
func (d DType) appendJSON(text []byte, word uint64) []byte {
	switch {
	case d == Bool:
		return strconv.AppendBool(text, word != 0)
	case d.IsFloat():
		return appendFloat(text, d.toFloat(word), max(8*d.Size(), 32))
	}
	n := d.toInteger(word)
	if n.negative {
		text = append(text, '-')
	}
	return strconv.AppendUint(text, n.magnitude, 10)
}

func appendFloat(text []byte, x float64, width int) []byte {
	switch {
	case math.IsNaN(x):
		return append(text, `"NaN"`...)
	case math.IsInf(x, 1):
		return append(text, `"Infinity"`...)
	case math.IsInf(x, -1):
		return append(text, `"-Infinity"`...)
	}
	start := len(text)
	text = jsontext.AppendFloat(text, x, width)
	if number := text[start:]; bytes.IndexByte(number, '.') < 0 && bytes.IndexByte(number, 'e') < 0 {
		text = append(text, ".0"...)
	}
	return text
}
