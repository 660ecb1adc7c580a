package offline

import (
	"math"
	"slices"
	"unicode/utf8"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// checkNumbers refuses the values of a chunk's reserved columns that an append would.
func (p *plan) checkNumbers(chunk []tensor.Tensor, first int) error {
	for i, priority := range valuesOf[float32](chunk, "_priority") {
		if !(priority >= 0 && priority <= math.MaxFloat32) {
			return fault.Invalid.Errorf("row %d has the _priority %v, want one that is finite and not negative", first+i, priority)
		}
	}
	limits := map[string]int64{"_step": math.MaxInt64, "_position": schema.MaxPosition, "_group": math.MaxInt64, "_version": math.MaxInt64}
	for name, axis := range p.table.Ragged {
		limits[tensor.LengthName(name)] = int64(*axis.Max)
	}
	for name, most := range limits {
		for i, value := range valuesOf[int64](chunk, name) {
			if value < 0 || value > most {
				return fault.Invalid.Errorf("row %d has the %s %d, want 0 to %d", first+i, name, value, most)
			}
		}
	}
	return nil
}

// checkFields refuses a string that is not UTF-8, and a row that lacks a field which is not late.
func (p *plan) checkFields(chunk []tensor.Tensor, first int) error {
	for _, t := range chunk {
		field, isField := p.table.Fields[t.Name]
		if i := slices.Index(valuesOf[bool](chunk, tensor.HasName(t.Name)), false); i >= 0 && isField && !field.Late {
			return fault.Invalid.Errorf("row %d lacks %q, and in this table that field is not late", first+i, t.Name)
		}
		if !field.IsString {
			continue
		}
		text := t.Data
		for i, length := range valuesOf[int64](chunk, tensor.LengthName(t.Name)) {
			if !utf8.Valid(text[:length]) {
				return fault.Invalid.Errorf("row %d of %q is not UTF-8", first+i, t.Name)
			}
			text = text[length:]
		}
	}
	return nil
}
