package schema

import (
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

// maxLate is the bits of the word in which a row says which late fields it has.
const maxLate = 64

// LateNames returns the names of the late fields in order.
func (t *Table) LateNames() []string {
	return slices.DeleteFunc(t.FieldNames(), func(name string) bool { return !t.Fields[name].Late })
}

func (t *Table) checkLate() error {
	late, isPrompt := t.LateNames(), func(name string) bool { return !t.Fields[name].Late }
	switch {
	case len(late) > maxLate:
		return fault.TooLarge.Errorf("%d late fields, and the limit is %d", len(late), maxLate)
	case len(late) == len(t.Fields):
		return fault.Invalid.Errorf("every field is late; an append needs one that is not")
	}
	for _, name := range late {
		if role := t.fixedRole(name); role != "" {
			return fault.Invalid.Errorf("field %q cannot be late: it is %s", name, role)
		}
		if axis := t.Fields[name].Ragged; axis != "" && !slices.ContainsFunc(t.FieldsOn(axis), isPrompt) {
			return fault.Invalid.Errorf("field %q is late, so it must share its axis %q with a field that is not, which gives each row its length", name, axis)
		}
	}
	return nil
}
