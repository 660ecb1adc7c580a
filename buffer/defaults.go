package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// checkSomeField refuses an append that leaves out every field of a table whose fields are all optional.
// Rows with nothing in them would otherwise count as no rows.
func checkSomeField(columns *column.List, in Batch) error {
	for i := range columns.Fields {
		if !columns.Fields[i].IsOptional() || in.Has(column.FirstField+i) {
			return nil
		}
	}
	return fault.Invalid.Errorf("the append leaves out every field; give at least one, such as %q, to say how many rows there are", columns.Fields[0].Name)
}

// withDefaults returns an append's inputs, with the default of each field that they leave out.
// It leaves c.In as it is, because a request that waits uses it again after this attempt's scratch memory is gone.
func (c *Call) withDefaults() (Batch, error) {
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
		if err := fillDefault(c.work, columns, in, at, c.batchShape[0]); err != nil {
			return nil, err
		}
	}
	return in, nil
}

// fillDefault gives a batch of n rows a field's default. If nothing gives a ragged field its length, that is 0, or its string's.
func fillDefault(work *device.Work, columns *column.List, in Batch, at, n int) (err error) {
	field, lead := &columns.All[at], n
	if field.IsRagged() && !in.Has(field.Length) {
		if in[field.Length], err = work.Array(nil, tensor.Int64, work.Shape(nil, n)); err != nil {
			return err
		}
		length := 0
		if field.IsString {
			length = len(field.Default)
		}
		rows.Fill(elem.View[int64](in[field.Length].Host), int64(length))
	}
	if field.IsRagged() {
		lead = sum(elem.View[int64](in[field.Length].Host))
	}
	if in[at], err = work.Array(nil, field.DType, work.Shape([]int{lead}, field.Shape...)); err == nil {
		elem.Repeat(in[at].Host, field.Default)
	}
	return err
}
