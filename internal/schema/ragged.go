package schema

import (
	"maps"
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

// Axis is a ring of steps, in which the ragged fields that name it keep their values.
type Axis struct {
	Capacity *int `json:"capacity"`
	Max      *int `json:"max"` // steps in one row
}

// resized returns the axis with about another capacity. A max that is the whole capacity stays so, and any other is kept.
func (a Axis) resized(capacity int) Axis {
	if *a.Max == *a.Capacity {
		return Axis{&capacity, new(capacity)}
	}
	return Axis{new(max(capacity, *a.Max)), a.Max}
}

// StringBytesPerRow gives the capacity of a string's axis that is not declared.
const StringBytesPerRow = 256

// AxisNames returns the names of the axes in order.
func (t *Table) AxisNames() []string { return slices.Sorted(maps.Keys(t.Ragged)) }

// FieldsOn returns the names of the fields on an axis, in order.
func (t *Table) FieldsOn(axis string) []string {
	return slices.DeleteFunc(t.FieldNames(), func(name string) bool { return t.Fields[name].Ragged != axis })
}

func (t *Table) completeAxes() error {
	axes := map[string]Axis{}
	maps.Copy(axes, t.Ragged)
	for name, field := range t.Fields {
		if axis := axes[name]; field.IsString {
			fill(&axis.Capacity, min(StringBytesPerRow*t.Capacity, maxSlots))
			axes[name] = axis
		}
	}
	for _, name := range t.FieldNames() {
		axis := t.Fields[name].Ragged
		if _, declared := axes[axis]; axis != "" && !declared {
			return fault.Invalid.Errorf(`field %q: there is no axis %.300q; declare it, as in "ragged": {%.300[2]q: {"capacity": 1000000}}`, name, axis)
		}
		if role := t.fixedRole(name); axis != "" && role != "" {
			return fault.Invalid.Errorf("field %q cannot be ragged or a string: it is %s", name, role)
		}
	}
	if t.Ragged = nil; len(axes) == 0 {
		return nil
	}
	if t.Ragged = axes; t.IsPool() {
		return fault.Invalid.Errorf("evict %q takes no ragged fields or strings: their steps lie in a ring, so the oldest rows must go first", t.Evict)
	}
	for _, name := range t.AxisNames() {
		if err := t.completeAxis(name); err != nil {
			return err
		}
	}
	return nil
}

func (t *Table) completeAxis(name string) error {
	if err := CheckFieldName("axis", name); err != nil {
		return err
	}
	axis := t.Ragged[name]
	switch {
	case len(t.FieldsOn(name)) == 0:
		return fault.Invalid.Errorf(`ragged.%s: no field is on this axis; give one "ragged": %[1]q`, name)
	case axis.Capacity == nil:
		return fault.Invalid.Errorf(`ragged.%s: "capacity" is missing; set it to the sum of the lengths of all the rows that the table is to hold`, name)
	case *axis.Capacity < 1 || *axis.Capacity > maxSlots:
		return fault.Invalid.Errorf("ragged.%s.capacity is %d, want 1 to %d", name, *axis.Capacity, maxSlots)
	}
	if fill(&axis.Max, *axis.Capacity); *axis.Max < 1 || *axis.Max > *axis.Capacity {
		return fault.Invalid.Errorf("ragged.%s.max is %d, want 1 to the axis's capacity, %d", name, *axis.Max, *axis.Capacity)
	}
	t.Ragged[name] = axis
	switch text := t.Fields[name]; {
	case !text.IsString || text.Default == nil:
	case len(t.FieldsOn(name)) > 1:
		return fault.Invalid.Errorf(`field %q takes no "default" while other fields are on its axis: their lengths would differ`, name)
	case len(text.DefaultElement()) > *axis.Max:
		return fault.Invalid.Errorf(`field %q: "default" has %d bytes, and the max of its axis is %d`, name, len(text.DefaultElement()), *axis.Max)
	}
	return nil
}

// fixedRole says why an append must give a field one value of a fixed size, or returns "".
func (t *Table) fixedRole(name string) string {
	switch e := t.Episodes; {
	case slices.ContainsFunc(t.Frames, func(g FrameGroup) bool { return slices.Contains(g.Fields, name) }):
		return "kept as frames"
	case e == nil:
	case name == *e.Reward:
		return `the reward of episodes; set episodes.reward to another field, or to ""`
	case name == *e.Terminated || name == *e.Truncated:
		return "an end flag of episodes"
	}
	return ""
}
