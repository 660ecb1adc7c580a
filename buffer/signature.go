package buffer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Op is an operation on a table that takes and gives tensors.
type Op string

// The operations.
const (
	Append Op = "append"
	Sample Op = "sample"
	Update Op = "update"
	Get    Op = "get"
	Scan   Op = "scan"
)

// Call is one operation with its arguments.
type Call struct {
	Op   Op
	In   Batch
	Draw Draw  // of a sample; a scan uses its N
	From int64 // of a scan
	// Skip marks the columns that the caller will not use, which are then left out. It may be nil.
	Skip []bool
	// Out is absent on entry, and gets the results.
	Out Batch
	// Into, if it is on the table's device and has room for all of a sample's results, each at its
	// NextOffset, is where the fields are gathered. It is never read.
	Into device.Span
	// Placed is set if Into is on a GPU and gets the other results too, by the launch that gathers the fields.
	// Out has those in host memory as well.
	Placed bool
}

// NextOffset returns where a result starts in a call's Into, given where the one before it ends.
func NextOffset(end int) int { return roundUp(end, cacheLine) }

// Do checks and runs a call.
func (tx *Tx) Do(t *Table, c *Call) error {
	lead, err := t.check(tx.Work, c)
	if err != nil {
		return err
	}
	switch c.Op {
	case Append:
		return tx.append(t, c, lead[0])
	case Sample:
		return tx.sample(t, c, lead)
	case Scan:
		return tx.scan(t, c)
	default:
		return tx.lookUp(t, c, lead)
	}
}

// Infer checks a call whose inputs have no data, and sets the dtypes and shapes of its results.
// A length, or the draw's N, may be -1 for one that is not yet known.
func (t *Table) Infer(c *Call) error {
	var work device.Work
	lead, err := t.check(&work, c)
	if err != nil {
		return err
	}
	t.shapeResults(&work, c, lead)
	return nil
}

// Input returns the column of a tensor that op takes, or an error that says why it does not.
func (t *Table) Input(op Op, name string) (int, error) {
	column, known := t.byName[name]
	isField := known && column >= firstField && column < firstField+len(t.fields)
	switch {
	case isField && op == Update && t.fields[column-firstField].stack >= 0:
		return 0, t.errorf(fault.Invalid, "%q cannot be updated: rows share its frames", name)
	case isField && op == Update && t.fields[column-firstField].role&isEndFlag != 0:
		return 0, t.errorf(fault.Invalid, "%q cannot be updated: it marks the ends of episodes", name)
	case name == "_priority" && op != Get && op != Scan && !t.prioritized:
		return 0, t.errorf(fault.Invalid, `"_priority" needs a prioritized table, and this one is %s`, t.definition.Sampler.Kind)
	case op == Append && (isField || name == "_priority" || name == "_stream"),
		op == Update && (isField || name == "_priority" || name == "_id"),
		op == Sample && (name == "_priority" || name == "_id"),
		op == Get && name == "_id":
		return column, nil
	case !known && (op == Append || op == Update):
		return 0, t.errorf(fault.Invalid, "there is no field %.300q; the fields are %.1000s", name, strings.Join(t.definition.FieldNames(), ", "))
	}
	return 0, t.errorf(fault.Invalid, "%s takes no tensor %.300q", op, name)
}

// ReadsOnHost reports whether the table looks at an input's values, so that a caller which has them on a GPU
// does well to download them before it locks. With frames, the flags share the wait for the frames' matches.
func (t *Table) ReadsOnHost(column int) bool {
	return column < firstField || t.frames == nil && t.fields[column-firstField].role&isEndFlag != 0
}

// check returns the leading lengths of the call's rows: [n], or [n, L] for windows.
func (t *Table) check(work *device.Work, c *Call) ([]int, error) {
	switch c.Op {
	case Sample:
		if s := t.definition.Sequence; s != nil {
			return work.Shape(nil, c.Draw.N, s.Length), t.checkDraw(&c.Draw)
		}
		return work.Shape(nil, c.Draw.N), t.checkDraw(&c.Draw)
	case Scan:
		return work.Shape(nil, -1), nil
	}
	if !c.In.Any() {
		return work.Shape(nil, 0), nil
	}
	if err := t.checkRequired(c); err != nil {
		return nil, err
	}
	if ids := c.In[colID].Shape; len(ids) == 2 && t.definition.Sequence != nil {
		return ids, t.checkWindows(c.In, ids)
	}
	n, err := t.countRows(c.In)
	return work.Shape(nil, n), err
}

func (t *Table) checkRequired(c *Call) error {
	if c.Op != Append {
		if !present(c.In[colID]) {
			return t.errorf(fault.Invalid, `"_id" is missing`)
		}
		return nil
	}
	for _, f := range t.fields {
		if !present(c.In[f.column]) {
			return t.errorf(fault.Invalid, "field %q is missing", t.columns[f.column].Name)
		}
	}
	if n, _ := t.rowsIn(c.In, firstField); t.definition.Episodes != nil && !present(c.In[colStream]) && n != 0 {
		return t.errorf(fault.Invalid, `"_stream" is missing: with episodes, every row needs the number of its actor or environment`)
	}
	return nil
}

// Rows returns how many rows the fields of an append hold, or 0 if they are not sound.
func (t *Table) Rows(in Batch) int {
	n, _ := t.rowsIn(in, firstField)
	return n
}

func (t *Table) countRows(in Batch) (int, error) {
	rows, counted := -1, 0
	for column := range in {
		if !present(in[column]) {
			continue
		}
		n, err := t.rowsIn(in, column)
		switch {
		case err != nil:
			return 0, err
		case rows < 0:
			rows, counted = n, column
		case n >= 0 && n != rows:
			return 0, t.errorf(fault.Invalid, "%q has %d rows and %q has %d, want the same number",
				t.columns[counted].Name, rows, t.columns[column].Name, n)
		}
	}
	return rows, nil
}

// rowsIn reads a tensor as one row or as a batch. JSON cannot give an empty batch its other axes.
func (t *Table) rowsIn(in Batch, column int) (int, error) {
	got, want := in[column].Shape, t.columns[column].Shape
	switch {
	case fits(got, want):
		return 1, nil
	case len(got) > 0 && (fits(got[1:], want) || len(got) == 1 && got[0] == 0):
		return got[0], nil
	}
	batch := strings.TrimSpace("n " + strings.Trim(fmt.Sprint(want), "[]"))
	return 0, t.errorf(fault.Invalid, "%q has shape %v, want %v for one row or [%s] for n", t.columns[column].Name, got, want, batch)
}

func (t *Table) checkWindows(in Batch, lead []int) error {
	if lead[1] == 0 {
		return t.errorf(fault.Invalid, `"_id" has shape %v, want windows of 1 or more rows`, lead)
	}
	for column, a := range in {
		want := lead[:1]
		if column != colPriority && present(a) {
			want = slices.Concat(lead, t.columns[column].Shape)
		}
		if present(a) && !fits(a.Shape, want) {
			return t.errorf(fault.Invalid, `%q has shape %v, want %v to go with "_id"`, t.columns[column].Name, a.Shape, want)
		}
	}
	return nil
}

// fits reports whether two shapes can be the same, where -1 is a length that is not known.
func fits(a, b []int) bool {
	return slices.EqualFunc(a, b, func(x, y int) bool { return x == y || x < 0 || y < 0 })
}

// shapeResults gives each result of a call its dtype and shape.
func (t *Table) shapeResults(work *device.Work, c *Call, lead []int) {
	give := func(given bool, column int, lead []int) {
		if given && (c.Skip == nil || !c.Skip[column]) {
			spec := t.columns[column].Spec
			c.Out[column] = device.Array{DType: spec.DType, Shape: work.Shape(lead, spec.Shape...)}
		}
	}
	sample, rows := c.Op == Sample, lead[:1]
	give(c.Op == Append || sample || c.Op == Scan, colID, lead)
	give(c.Op == Update || c.Op == Get, colFound, lead)
	give(t.prioritized && (c.Op == Get || c.Op == Scan || c.Op == Update && present(c.In[colPriority])), colPriority, rows)
	give(c.Op == Scan && t.streams != nil, colStream, rows)
	for _, f := range t.fields {
		give(c.Op != Append && (c.Op != Update || present(c.In[f.column])), f.column, lead)
	}
	if !sample {
		return
	}
	give(true, colProbability, rows)
	give(true, colWeight, rows)
	give(len(lead) == 2, colMask, lead)
	give(c.Draw.Steps > 0, colDiscount, rows)
	give(c.Draw.Totals, colReady, nil)
	give(c.Draw.Totals, colMass, nil)
	give(c.Draw.Totals && c.Draw.Normalize == ByTable, colLeast, nil)
	for _, name := range c.Draw.Future {
		give(true, t.byName[name]+len(t.fields), rows)
	}
}

// allocResults gives each result its memory: the fields on the table's device, the rest on the host.
func (tx *Tx) allocResults(t *Table, c *Call, lead []int) (err error) {
	t.shapeResults(tx.Work, c, lead)
	direct := c.Op == Sample && c.Into.GPU == t.ring.GPU && placeResults(c.Out, c.Into)
	c.Placed = direct && c.Into.GPU != nil
	for column := range c.Out {
		out := &c.Out[column]
		if !present(*out) || direct && column >= firstField {
			continue
		}
		place, inInto := t.ring.GPU, out.Span
		if column < firstField {
			place = nil
		}
		if *out, err = tx.Work.Array(place, out.DType, out.Shape); err != nil {
			return err
		}
		if c.Placed {
			tx.columns = append(tx.columns, device.Whole(out.Span, inInto))
		}
	}
	return nil
}

// placeResults gives each of out its part of into, and reports whether all fit.
func placeResults(out Batch, into device.Span) bool {
	end := 0
	for column := range out {
		a := &out[column]
		if !present(*a) {
			continue
		}
		start := NextOffset(end)
		size, ok := tensor.Spec{DType: a.DType, Shape: a.Shape}.Size()
		if !ok || into.Size == 0 || size > into.Size-start {
			return false
		}
		end = start + size
		a.Span = into.Slice(start, end)
	}
	return true
}
