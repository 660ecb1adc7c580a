package schema

import (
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
// or nil for zeros. With no shape given, the variable takes that of its value.
func ParseVariable(text []byte, maxRank int) (*Variable, []byte, error) {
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

// Spec returns the variable's dtype and shape.
func (v *Variable) Spec() tensor.Spec { return tensor.Spec{DType: v.DType, Shape: v.Shape} }
