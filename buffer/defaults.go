package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// checkSomeField refuses an append that leaves out every field of a table whose fields all have defaults.
// Rows with nothing in them would otherwise count as no rows.
func checkSomeField(columns *column.List, in Batch) error {
	for i := range columns.Fields {
		if columns.Fields[i].Default == nil || in.Has(column.FirstField+i) {
			return nil
		}
	}
	return fault.Invalid.Errorf("the append leaves out every field; give at least one, such as %q, to say how many rows there are", columns.Fields[0].Name)
}

// withDefaults returns an append's inputs, with the default of each field that they leave out.
// It leaves c.In as it is, because a request that waits uses it again after this attempt's scratch memory is gone.
func (c *Call) withDefaults() (in Batch, err error) {
	columns := c.table.columns
	if !columns.HasDefaults {
		return c.In, nil
	}
	in, shared := c.In, true
	for i := range columns.Fields {
		field, at := &columns.Fields[i], column.FirstField+i
		if field.Default == nil || in.Has(at) {
			continue
		}
		if shared {
			in, shared = slices.Clone(in), false
		}
		if in[at], err = c.work.Array(nil, field.DType, c.work.Shape(c.batchShape, field.Shape...)); err != nil {
			return nil, err
		}
		elem.Repeat(in[at].Host, field.Default)
	}
	return in, nil
}
