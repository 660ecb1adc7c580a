package schema

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Weights is the definition of a variable that holds many tensors.
type Weights struct {
	Tensors []NamedSpec `json:"tensors"`
	// Metadata is the clients' own. It goes with every version, as the __metadata__ of safetensors.
	Metadata map[string]string `json:"metadata,omitempty"`
}

// NamedSpec is one of the tensors of weights.
type NamedSpec struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int        `json:"shape"`
}

func (s NamedSpec) String() string { return fmt.Sprintf("%s %v", s.DType, s.Shape) }

// IsWeights reports whether a variable's definition is that of weights.
func IsWeights(text []byte) bool { return member(text, "tensors") != nil }

// ParseWeights reads and checks a definition of weights.
func ParseWeights(text []byte, maxRank int) (*Weights, error) {
	w := &Weights{}
	if err := Decode(text, w); err != nil {
		return nil, err
	}
	total, named := 0, map[string]bool{}
	for _, t := range w.Tensors {
		size, valid := tensor.Spec{DType: t.DType, Shape: t.Shape}.Size()
		switch {
		case t.Name == "__metadata__":
			return nil, fault.Invalid.Errorf("safetensors keeps the name %q for itself", t.Name)
		case named[t.Name]:
			return nil, fault.Invalid.Errorf("tensor %.300q is given twice", t.Name)
		case t.DType == 0:
			return nil, fault.Invalid.Errorf(`tensor %.300q: "dtype" is missing`, t.Name)
		case len(t.Shape) > maxRank:
			return nil, fault.TooLarge.Errorf("tensor %.300q has %d axes, and the limit is %d (--max-rank)", t.Name, len(t.Shape), maxRank)
		case slices.ContainsFunc(t.Shape, func(length int) bool { return length < 0 }):
			return nil, fault.Invalid.Errorf("tensor %.300q has the shape %v, want lengths of 0 or more", t.Name, t.Shape)
		case !valid || size > maxValueBytes-total:
			return nil, fault.TooLarge.Errorf("with tensor %.300q of %v, the tensors take more than %d bytes", t.Name, t, maxValueBytes)
		}
		total, named[t.Name] = total+size, true
	}
	return w, nil
}

// Difference describes the first way in which some tensors with distinct names differ from these, in whatever order they come.
// It returns "" if there is none.
func (w *Weights) Difference(others []NamedSpec) string {
	unmatched := make(map[string]NamedSpec, len(others))
	for _, other := range others {
		unmatched[other.Name] = other
	}
	for _, own := range w.Tensors {
		other, found := unmatched[own.Name]
		if !found {
			return fmt.Sprintf("tensor %.300q, of %v, is not among those given", own.Name, own)
		}
		if other.DType != own.DType || !slices.Equal(other.Shape, own.Shape) {
			return fmt.Sprintf("tensor %.300q is %v, not %v", own.Name, own, other)
		}
		delete(unmatched, own.Name)
	}
	for _, other := range others {
		if _, found := unmatched[other.Name]; found {
			return fmt.Sprintf("tensors do not include %.300q", other.Name)
		}
	}
	return ""
}
