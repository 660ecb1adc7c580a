package schema

import (
	"bytes"
	"fmt"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Field is the definition of one of a table's fields.
type Field struct {
	tensor.Spec // of one row or, if it is ragged, of one step. A string's is one uint8
	IsString    bool
	// Ragged names the axis along which its length differs by row, if it has one. A parsed string has the axis of its own name.
	Ragged string
	// Late says that an append may leave it out, for an update or an ack to set.
	Late bool
	// Default, unless nil, is the number that fills the field's whole value where an append leaves it out, or a string's text.
	// Once parsed it is written as a reply would write it, so that equal defaults have equal text.
	Default jsontext.Value
}

// fieldJSON is a Field as definitions write it.
type fieldJSON struct {
	DType   fieldType      `json:"dtype"`
	Shape   []int          `json:"shape"`
	Ragged  string         `json:"ragged,omitzero"`
	Late    bool           `json:"late,omitzero"`
	Default jsontext.Value `json:"default,omitzero"`
}

// fieldType is a dtype, or stringType.
type fieldType uint8

const stringType fieldType = 255

func (t fieldType) MarshalText() ([]byte, error) {
	if t == stringType {
		return []byte("string"), nil
	}
	return tensor.DType(t).MarshalText()
}

func (t *fieldType) UnmarshalText(name []byte) error {
	if *t = stringType; string(name) == "string" {
		return nil
	}
	if err := (*tensor.DType)(t).UnmarshalText(name); err != nil {
		return fmt.Errorf("%w, string", err)
	}
	return nil
}

// MarshalJSONTo implements json.MarshalerTo.
func (f Field) MarshalJSONTo(encoder *jsontext.Encoder) error {
	written := fieldJSON{fieldType(f.DType), f.Shape, f.Ragged, f.Late, f.Default}
	if f.IsString {
		written.DType, written.Ragged = stringType, ""
	}
	return json.MarshalEncode(encoder, written)
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (f *Field) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	var written fieldJSON
	err := json.UnmarshalDecode(decoder, &written)
	*f = Field{tensor.Spec{DType: tensor.DType(written.DType), Shape: written.Shape}, written.DType == stringType, written.Ragged, written.Late, written.Default}
	if f.IsString {
		f.DType = tensor.Uint8
	}
	return err
}

// complete checks a field by itself, and fills in what it leaves out.
func (f *Field) complete(name string, maxRank int) error {
	if f.Default.Kind() == 'n' {
		f.Default = nil
	}
	switch {
	case f.Late && f.Default != nil:
		return fault.Invalid.Errorf(`a late field takes no "default": a row that leaves it out lacks it, and reads as zeros`)
	case f.IsString:
		return f.completeString(name)
	case f.Ragged != "":
		maxRank-- // its steps take an axis
	}
	if err := checkStored(f.Spec, maxRank); err != nil {
		return err
	}
	return f.completeDefault()
}

func (f *Field) completeString(name string) error {
	switch {
	case len(f.Shape) > 0:
		return fault.Invalid.Errorf("a string takes no shape, and has %v: each row holds one", f.Shape)
	case f.Ragged != "" && f.Ragged != name:
		return fault.Invalid.Errorf(`a string takes no "ragged": its bytes lie on an axis of its own name`)
	case f.Late:
		return fault.Invalid.Errorf("a string cannot be late: a row's lengths are fixed when it is appended")
	case f.Default != nil && f.Default.Kind() != '"':
		return fault.Invalid.Errorf(`"default" is %s, want a string`, jsonKinds[f.Default.Kind()])
	}
	if f.Ragged = name; f.Default == nil {
		return nil
	}
	return f.Default.Canonicalize()
}

// DefaultElement returns the bytes of a parsed field's default, or nil if it has none. A string's are its whole text.
func (f Field) DefaultElement() []byte {
	if f.Default == nil {
		return nil
	}
	if f.IsString {
		text, _ := jsontext.AppendUnquote([]byte{}, f.Default) // completeString has accepted it
		return text
	}
	value, _ := tensor.ParseLiteral("default", f.Default, f.DType) // completeDefault has accepted it
	return value.Data
}

// completeDefault checks the default by the rules for an appended value, and also refuses one that would round to zero.
func (f *Field) completeDefault() error {
	switch f.Default.Kind() {
	case 0:
		return nil
	case '[', '{':
		return fault.Invalid.Errorf(`"default" is %s, want one number, which fills the whole value`, jsonKinds[f.Default.Kind()])
	}
	value, err := tensor.ParseLiteral("default", f.Default, f.DType)
	if err != nil {
		return err
	}
	var text bytes.Buffer
	if err := tensor.WriteJSON(&text, []tensor.Tensor{value}); err != nil {
		return err
	}
	held := parts(text.Bytes())["default"]
	if f.Default.Kind() == '0' && f.DType.IsFloat() && isZero(held) && !isZero(f.Default) {
		return fault.Invalid.Errorf(`"default" is %.40s, which %s would round to 0`, []byte(f.Default), f.DType)
	}
	f.Default = held
	return nil
}

// isZero reports whether a JSON number is exactly 0.
func isZero(number []byte) bool {
	rest := bytes.TrimLeft(number, "-0.")
	return len(rest) == 0 || rest[0] == 'e' || rest[0] == 'E'
}
