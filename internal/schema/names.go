package schema

import (
	"regexp"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const plainCharacters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"

var fieldName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_./-]{0,255}$`)

// CheckName checks the name of a table, a variable, a graph, a node or a writer.
func CheckName(what, name string) error {
	// Every sequenced request comes here, and a regular expression would take a microsecond.
	if name == "" || len(name) > 128 || strings.TrimLeft(name, plainCharacters) != "" {
		return fault.Invalid.Errorf("%s name %.140q: want 1 to 128 ASCII letters, digits, _ and -", what, name)
	}
	return nil
}

// CheckFieldName checks the name of a field.
func CheckFieldName(what, name string) error {
	if !fieldName.MatchString(name) {
		return fault.Invalid.Errorf("%s name %.270q: want a letter, then up to 255 ASCII letters, digits and _ . / -", what, name)
	}
	return nil
}

// CheckTensorName checks the name of a graph's input or output, which may also start with _, as _id does.
func CheckTensorName(what, name string) error {
	if rest, ours := strings.CutPrefix(name, "_"); ours && fieldName.MatchString(rest) {
		return nil
	}
	return CheckFieldName(what, name)
}

// checkStored checks the spec of a field or a variable.
func checkStored(spec tensor.Spec, maxRank int) error {
	switch size, fits := spec.Size(); {
	case slices.ContainsFunc(spec.Shape, func(length int) bool { return length < 1 }):
		return fault.Invalid.Errorf("shape %v: every length must be 1 or more", spec.Shape)
	case spec.DType == 0:
		return fault.Invalid.Errorf(`"dtype" is missing`)
	case len(spec.Shape) > maxRank:
		return fault.TooLarge.Errorf("the shape has %d axes, and the limit is %d", len(spec.Shape), maxRank)
	case !fits || size > maxValueBytes:
		return fault.TooLarge.Errorf("shape %v of %s takes more than %d bytes", spec.Shape, spec.DType, maxValueBytes)
	}
	return nil
}

// maxValueBytes keeps sums and products of sizes far from overflow.
const maxValueBytes = 1 << 40
