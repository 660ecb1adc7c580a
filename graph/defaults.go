package graph

import "github.com/replayring/replayring/internal/schema"

// fieldDefaults holds the element that fills each field which has a default, or a string's whole text.
type fieldDefaults map[string][]byte

// declareFields notes which fields of an append are required, and which have a default.
func (p *Program) declareFields(table *schema.Table) {
	p.defaults = fieldDefaults{}
	for _, name := range table.FieldNames() {
		if field := table.Fields[name]; field.Default != nil {
			p.defaults[name] = field.DefaultElement()
		} else if !field.Late {
			p.required = append(p.required, name)
		}
	}
}

// Default returns what fills an input which is left out, or nil if it has none. It suits tensor.Decoder.
func (p *Program) Default(name string) []byte { return p.defaults[name] }
