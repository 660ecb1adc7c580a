package graph

import (
	"bytes"

	"github.com/replayring/replayring/internal/schema"
)

// fieldDefaults is what a decoder must know to read JSON rows of which only some give a field.
type fieldDefaults struct {
	elements map[string][]byte
	rowBytes int // of all the fields that have a default
}

// declareFields sorts the fields of an append into those that are required and those that have a default.
func (p *Program) declareFields(table *schema.Table) {
	p.defaults.elements = map[string][]byte{}
	for _, name := range table.FieldNames() {
		field := table.Fields[name]
		if field.Default == nil {
			p.required = append(p.required, name)
			continue
		}
		size, _ := field.Size()
		p.defaults.elements[name] = field.DefaultElement()
		p.defaults.rowBytes += size
	}
}

// Default returns the element that fills an input which is left out, or nil if it has none. It suits tensor.Decoder.
func (p *Program) Default(name string) []byte { return p.defaults.elements[name] }

// DefaultBytes returns a bound, of at most limit, on the bytes that defaults add to a JSON body when it is decoded.
func (p *Program) DefaultBytes(body []byte, limit int) int {
	if p.defaults.rowBytes == 0 {
		return 0
	}
	// Only a field that some row gives is filled in, so the other rows count.
	rows := max(bytes.Count(body, []byte("{"))-1, 0)
	if rows > limit/p.defaults.rowBytes {
		return limit
	}
	return rows * p.defaults.rowBytes
}
