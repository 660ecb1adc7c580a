package column

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/replayring/replayring/internal/fault"
)

// Rows returns how many rows a column's tensor holds. It may be one row with no batch axis.
// While a graph is compiled, a length may be -1 for one that is not yet known.
func (l *List) Rows(in Batch, column int) (int, error) {
	got, want := in[column].Shape, l.All[column].Shape
	switch {
	case fits(got, want):
		return 1, nil
	case len(got) > 0 && (fits(got[1:], want) || len(got) == 1 && got[0] == 0): // JSON cannot give an empty batch its other axes
		return got[0], nil
	}
	return 0, fault.Invalid.Errorf("%q has shape %v, want %v for one row or %s for n", l.All[column].Name, got, want, withLead("n", want))
}

// withLead writes a shape with a named axis before it.
func withLead(lead string, shape []int) string {
	return "[" + strings.TrimSpace(lead+" "+strings.Trim(fmt.Sprint(shape), "[]")) + "]"
}

// CommonRows returns the number of rows that every tensor of a batch must have, other than _frames and ragged fields.
func (l *List) CommonRows(in Batch) (int, error) {
	if err := l.checkRagged(in); err != nil {
		return 0, err
	}
	rows, counted := -1, 0
	for column := range in[:l.Frames.Sent] {
		if !in.Has(column) || l.All[column].IsRagged() {
			continue
		}
		n, err := l.Rows(in, column)
		switch {
		case err != nil:
			return 0, err
		case rows < 0:
			rows, counted = n, column
		case n >= 0 && n != rows:
			return 0, fault.Invalid.Errorf("%s has %d rows and %s has %d, want the same number", l.label(in, counted), rows, l.label(in, column), n)
		}
	}
	return rows, nil
}

// label names a batch's tensor in a message. A _length goes with its fields, since in JSON it is not written.
func (l *List) label(in Batch, column int) string {
	if l.All[column].IsLength() {
		return fmt.Sprintf("%q (of %s)", l.All[column].Name, l.NamesOn(in, column))
	}
	return strconv.Quote(l.All[column].Name)
}

// CheckFields checks that an append has every field that is not optional, or else _frames and _frame_index in place of a group's stacked ones.
func (l *List) CheckFields(in Batch) error {
	if err := l.checkFrames(in); err != nil {
		return err
	}
	for i := range l.Fields {
		switch field := FirstField + i; {
		case !l.IsIndexed(in, field) && !in.Has(field) && !l.All[field].IsOptional():
			return fault.Invalid.Errorf("field %q is missing", l.All[field].Name)
		case l.IsIndexed(in, field) && in.Has(field):
			return fault.Invalid.Errorf("field %q is given twice: whole, and by %q", l.All[field].Name, l.All[l.indexOf(field)].Name)
		case l.All[field].Late && !in.Has(field) && in.Has(l.All[field].Has):
			return fault.Invalid.Errorf("%q comes without the field %q", l.All[l.All[field].Has].Name, l.All[field].Name)
		}
	}
	return nil
}

// CheckWindows checks a batch whose _id has the shape [n, L]. Its fields and lengths have a value for each row,
// and its other tensors one for each window.
func (l *List) CheckWindows(in Batch) error {
	ids := in[ID].Shape
	if ids[1] == 0 {
		return fault.Invalid.Errorf(`"_id" has shape %v, want windows of 1 or more rows`, ids)
	}
	if err := l.checkRagged(in); err != nil {
		return err
	}
	for column := ID + 1; column < len(in); column++ {
		if !in.Has(column) || l.All[column].IsRagged() {
			continue
		}
		want := ids[:1]
		if l.IsField(column) || l.All[column].IsLength() {
			want = slices.Concat(ids, l.All[column].Shape)
		}
		if !fits(in[column].Shape, want) {
			return fault.Invalid.Errorf(`%q has shape %v, want %v to go with "_id"`, l.All[column].Name, in[column].Shape, want)
		}
	}
	return nil
}

// fits reports whether two shapes can be the same.
func fits(a, b []int) bool {
	return slices.EqualFunc(a, b, func(x, y int) bool { return x == y || x < 0 || y < 0 })
}
