package schema

import (
	"bytes"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Variable is a variable's definition. It leaves out the initial value, which matters only at creation.
type Variable struct {
	DType  tensor.DType `json:"dtype"`
	Shape  []int        `json:"shape"`
	Device string       `json:"device,omitzero"`
}

// ParseVariable reads and checks a variable's definition. It also returns the initial value,
// or nil for zeros. With no shape given, the variable takes that of its value, which may have up to maxBytes.
func ParseVariable(text []byte, maxRank, maxBytes int) (*Variable, []byte, error) {
	var given struct {
		Variable
		Value jsontext.Value `json:"value"`
	}
	if err := Decode(text, &given); err != nil {
		return nil, nil, err
	}
	v := given.Variable
	var initial tensor.Tensor
	if given.Value != nil && v.DType != 0 {
		if size := (1 + bytes.Count(given.Value, []byte(","))) * v.DType.Size(); size > maxBytes {
			return nil, nil, fault.TooLarge.Errorf(`"value" takes %d bytes once decoded, and the limit is %d (--max-body)`, size, maxBytes)
		}
		var err error
		if initial, err = tensor.ParseLiteral("value", given.Value, v.DType); err != nil {
			return nil, nil, err
		}
		if v.Shape == nil {
			v.Shape = initial.Shape
		}
		if !slices.Equal(initial.Shape, v.Shape) {
			return nil, nil, fault.Invalid.Errorf(`"value" has shape %v, want %v`, initial.Shape, v.Shape)
		}
	}
	return &v, initial.Data, checkStored(v.Spec(), maxRank)
}

// LiteralBytes returns how much of a variable's definition is the numbers of its initial value, which take far less memory
// to decode than other JSON does. It takes no memory itself. A mistake in the text is left for ParseVariable to report.
func LiteralBytes(text []byte) int {
	if value := member(text, "value"); !bytes.Contains(value, []byte("{")) {
		return len(value)
	}
	return 0
}

// member returns a part of text: the value of an object's key. It returns nil if there is none before any mistake.
func member(text []byte, key string) []byte {
	tokens := jsontext.NewDecoder(bytes.NewBuffer(text), jsontext.AllowDuplicateNames(true))
	if first, err := tokens.ReadToken(); err != nil || first.Kind() != '{' {
		return nil
	}
	for {
		name, err := tokens.ReadValue()
		if err != nil {
			return nil
		}
		isWanted := string(name) == `"`+key+`"`
		value, err := tokens.ReadValue()
		if err != nil {
			return nil
		}
		if isWanted {
			return value
		}
	}
}

// Spec returns the variable's dtype and shape.
func (v *Variable) Spec() tensor.Spec { return tensor.Spec{DType: v.DType, Shape: v.Shape} }
