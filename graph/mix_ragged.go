package graph

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// This file has what a mix does about ragged fields, strings and late fields.

// form is that of a tensor in the first table that has it. A run fails if the tables disagree about one that it takes or gives.
func (m *mix) form(k int) tensor.Form {
	for _, part := range m.parts {
		if c := part.columns[k]; c >= 0 {
			return formOf(part.rows, c, false)
		}
	}
	return tensor.Form{}
}

// checkForms refuses a tensor that two tables both have, but lay out differently.
func (m *mix) checkForms(k int, a, b *mixPart) error {
	first, second := formOf(a.rows, a.columns[k], false), formOf(b.rows, b.columns[k], false)
	if first.Axis == second.Axis && first.IsString == second.IsString {
		return nil
	}
	return fault.Invalid.Errorf("%q is %s in %s, and %s in %s; a mix leaves out a field that is not in its fields",
		m.outputs[k].name, describeForm(first), a.label(), describeForm(second), b.label())
}

func describeForm(form tensor.Form) string {
	switch {
	case form.IsString:
		return "a string"
	case form.Axis != "":
		return fmt.Sprintf("ragged on the axis %q", form.Axis)
	}
	return "of a fixed shape"
}

// chooseCompanions keeps a _length or a _has only if the batch has a field that it is about, or the request's fields name it.
// It comes after the fields that the tables do not share have been left out.
func (m *mix) chooseCompanions(r *run, fields []string) {
	for k, out := range m.outputs {
		if out.about != nil {
			r.omit[k] = !slices.Contains(fields, out.name) && !slices.ContainsFunc(out.about, func(field int) bool { return !r.omit[field] })
		}
	}
}

// addCompanions notes the _length and _has of one table, once its columns have their tensors.
func (m *mix) addCompanions(part *mixPart) {
	columns := part.rows.Columns()
	for _, column := range columns {
		out := &m.outputs[m.byName[column.Name]]
		for _, field := range column.Of {
			out.about = append(out.about, m.byName[columns[field].Name])
		}
	}
}

// countSteps sets the first axis of each ragged field of a batch whose samples have been made.
func (m *mix) countSteps(r *run, batch buffer.Batch) {
	for k := range batch {
		if !m.isRagged(batch, k) {
			continue
		}
		batch[k].Shape[0] = 0
		for i, part := range m.parts {
			batch[k].Shape[0] += r.draws[i].out[part.columns[k]].Shape[0]
		}
	}
}

// hasRagged reports whether a batch has a field whose size is known only once its rows are drawn.
func (m *mix) hasRagged(batch buffer.Batch) bool {
	for k := range batch {
		if m.isRagged(batch, k) {
			return true
		}
	}
	return false
}

func (m *mix) isRagged(batch buffer.Batch, k int) bool { return batch.Has(k) && m.form(k).Axis != "" }
