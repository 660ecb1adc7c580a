package schema

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Field is the definition of one of a table's fields.
type Field struct {
	tensor.Spec
	// Default, unless nil, is the number that fills the field's whole value where an append leaves it out.
	// Once parsed it is written as a reply would write it, so that equal defaults have equal text.
	Default jsontext.Value `json:"default,omitzero"`
}

// DefaultElement returns the bytes of a parsed field's default, or nil if it has none.
func (f Field) DefaultElement() []byte {
	if f.Default == nil {
		return nil
	}
	value, _ := tensor.ParseLiteral("default", f.Default, f.DType) // completeDefault has accepted it
	return value.Data
}

// completeDefault checks the default by the rules for an appended value, and also refuses one that would round to zero.
func (f *Field) completeDefault() error {
	switch f.Default.Kind() {
	case 0, 'n':
		f.Default = nil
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
