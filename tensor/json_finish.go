package tensor

import (
	"bytes"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// finish returns the tensors of a body that has been read. Those that it makes, _length and _has, come last.
func (r *rowReader) finish() ([]Tensor, error) {
	onlyNull := func(c *column) bool { return c.field != nil && c.batch == nil }
	r.columns = slices.DeleteFunc(r.columns, onlyNull)
	if err := r.settleRows(); err != nil {
		return nil, err
	}
	for _, a := range r.axes {
		if a.columns = slices.DeleteFunc(a.columns, onlyNull); len(a.columns) == 0 {
			continue
		}
		if err := r.settleLengths(a); err != nil {
			return nil, err
		}
	}
	tensors := make([]Tensor, len(r.columns), len(r.columns)+len(r.made))
	for i, c := range r.columns {
		if c.field != nil {
			if err := r.finishField(c); err != nil {
				return nil, err
			}
		}
		tensors[i] = c.Tensor
	}
	return append(tensors, r.made...), nil
}

// settleRows gives each column its batch axis, if the body is rows. Otherwise it decides what [] means for a ragged field:
// no rows if every tensor is [], and else the empty value of one row.
func (r *rowReader) settleRows() error {
	noRows := !r.stacked && !slices.ContainsFunc(r.columns, func(c *column) bool { return !c.isEmptyList() })
	for _, c := range r.columns {
		switch {
		case r.stacked && c.field == nil:
			c.Shape = withFirstAxis(r.row, c.Shape)
		case r.stacked:
			if err := r.catchUp(c); err != nil {
				return err
			}
			c.batch = withFirstAxis(r.row, c.batch)
		case noRows && c.field != nil && c.axis != nil:
			c.batch, c.given, c.axis.lengths = []int{0}, nil, nil
		}
	}
	return nil
}

// isEmptyList reports whether the one value of a column was [].
func (c *column) isEmptyList() bool {
	switch {
	case c.field == nil:
		return slices.Equal(c.Shape, []int{0})
	case len(c.batch) == 0:
		return !c.IsString && len(c.Data) == 0
	}
	return c.batch[0] == 0
}

// settleLengths gives every row a length on an axis, and makes _length.AXIS unless the body has it.
func (r *rowReader) settleLengths(a *axis) error {
	first := a.columns[0]
	if err := r.extend(a, len(first.given)); err != nil {
		return err
	}
	for _, c := range a.columns {
		if !sameRows(first.batch, c.batch) {
			return fault.Invalid.Errorf("%q has rows in the shape %v and %q in %v; fields on the axis %q must have the same rows",
				first.Name, first.batch, c.Name, c.batch, a.name)
		}
		for row, given := range c.given {
			if c.IsString && given == 0 {
				a.lengths[row] = int64(len(c.fill))
			}
		}
	}
	stated, err := r.companion(LengthName(a.name), Int64, first)
	if err != nil {
		return err
	}
	if stated != nil {
		return a.takeLengths(stated)
	}
	for row, length := range a.lengths {
		a.lengths[row] = max(length, 0)
	}
	r.made = append(r.made, lengthsOf(a.name, first.batch, a.lengths))
	return nil
}

// takeLengths checks the body's own _length.AXIS against the fields. It decides for the rows that give none of them.
func (a *axis) takeLengths(stated *column) error {
	for row, length := range elem.View[int64](stated.Data) {
		switch found := a.lengths[row]; {
		case length < 0:
			return fault.Invalid.Errorf("%s is %d, want a length", element(stated.Name, unravel(row, stated.Shape)), length)
		case found != unknown && found != length:
			return fault.Invalid.Errorf("%s is %d, but %q has the length %d there",
				element(stated.Name, unravel(row, stated.Shape)), length, a.witness(row, nil), found)
		}
		a.lengths[row] = length
	}
	return nil
}

// companion returns the body's tensor that has one element for each row of a field, or nil if it has none of that name.
func (r *rowReader) companion(name string, dtype DType, of *column) (*column, error) {
	c := r.byName[name]
	if c != nil && (c.DType != dtype || !sameRows(c.Shape, of.batch)) {
		return nil, fault.Invalid.Errorf("%q is %s %v, want %s %v to go with the rows of %q", name, c.DType, c.Shape, dtype, of.batch, of.Name)
	}
	return c, nil
}

// sameRows reports whether two batches have the same shape. One row may lack the batch axis.
func sameRows(a, b []int) bool {
	isOne := func(shape []int) bool { return len(shape) == 0 || len(shape) == 1 && shape[0] == 1 }
	return slices.Equal(a, b) || isOne(a) && isOne(b)
}

// finishField fills in the rows that gave no value, and sets the tensor's shape.
func (r *rowReader) finishField(c *column) error {
	width, _ := Spec{c.DType, c.Form.Shape}.Size()
	if bytes.IndexByte(c.given, 0) >= 0 {
		if err := r.fillAbsent(c, width); err != nil {
			return err
		}
		if c.Late {
			if err := r.makeHas(c); err != nil {
				return err
			}
		}
	}
	if c.axis == nil {
		c.Shape = append(slices.Clip(c.batch), c.Form.Shape...) // not nil, even for a scalar
		return nil
	}
	steps := 0
	for row := range c.given {
		steps += c.steps(row)
	}
	c.Shape = withFirstAxis(steps, c.Form.Shape)
	return nil
}

// steps returns how many times a row of a field holds the field's shape.
func (c *column) steps(row int) int {
	if c.axis == nil {
		return 1
	}
	return int(c.axis.lengths[row])
}

// fillAbsent puts the default, or zeros, in the rows that gave no value. A step has width bytes.
func (r *rowReader) fillAbsent(c *column, width int) error {
	steps := 0
	for row, given := range c.given {
		if given == 0 {
			steps += min(c.steps(row), math.MaxInt-steps)
		}
	}
	if err := r.makeUp(c.Name, steps, width); err != nil {
		return err
	}
	values := c.Data
	c.Data = elem.Make(len(values) + steps*width)
	rest := c.Data
	for row, given := range c.given {
		value := rest[:c.steps(row)*width]
		if rest = rest[len(value):]; given == 1 {
			values = values[copy(value, values):]
		} else if len(c.fill) > 0 {
			elem.Repeat(value, c.fill)
		}
	}
	return nil
}

// makeHas makes _has.FIELD for a late field that some rows lack. If the body has its own, that must be false for them.
func (r *rowReader) makeHas(c *column) error {
	stated, err := r.companion(HasName(c.Name), Bool, c)
	if err != nil {
		return err
	}
	if stated == nil {
		r.made = append(r.made, Tensor{HasName(c.Name), Bool, c.batch, c.given})
		return r.count(bytes.Count(c.given, []byte{1})) // markAbsent has counted the others
	}
	for row, has := range stated.Data {
		if has > c.given[row] {
			return fault.Invalid.Errorf("%s is true, but that row has no %q", element(stated.Name, unravel(row, stated.Shape)), c.Name)
		}
	}
	return nil
}
