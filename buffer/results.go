package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// give declares a result with some leading lengths, unless the caller skips it.
func (c *Call) give(i int, lead []int) {
	if !c.Discard && (c.Skip == nil || !c.Skip[i]) {
		spec := &c.table.columns.All[i].Spec
		c.Out[i] = device.Array{DType: spec.DType, Shape: c.work.Shape(lead, spec.Shape...)}
	}
}

// giveField declares a field, with its _has if it is late, and its _length if it is ragged.
func (c *Call) giveField(i int, lead []int) {
	field := &c.table.columns.All[i]
	if field.Late {
		c.give(field.Has, lead)
	}
	if field.IsRagged() {
		c.give(field.Length, lead)
		lead = c.work.Shape(nil, c.stepsOf(field))
	}
	c.give(i, lead)
}

// giveFields declares all of the table's fields.
func (c *Call) giveFields() {
	for i := range c.table.columns.Fields {
		c.giveField(column.FirstField+i, c.batchShape)
	}
}

// NextOffset returns where a result starts in a call's Into, given where the one before it ends.
func NextOffset(end int) int { return state.RoundUp(end, state.CacheLine) }

// declare declares the op's results, and checks that they fit a reply.
func (c *Call) declare() error {
	c.Op.gives(c)
	total := 0
	for i := 0; i < len(c.Out) && c.ReplyBytes > 0; i++ {
		if !c.Out.Has(i) {
			continue
		}
		size, ok := tensor.Spec{DType: c.Out[i].DType, Shape: c.Out[i].Shape}.Size()
		if !ok || size > math.MaxInt-total {
			size = math.MaxInt - total
		}
		if total += size; total > c.ReplyBytes {
			return ReplyTooLarge(total, c.ReplyBytes)
		}
	}
	return nil
}

// ReplyTooLarge returns the refusal of a reply that takes at least size bytes.
func ReplyTooLarge(size, limit int) error {
	return fault.TooLarge.Errorf("the reply would take %d bytes or more, and the limit is %d (--max-body)", size, limit)
}

// allocate declares the op's results, and gives each its memory: the fields and what a GPU's draw makes on the table's
// device, and the rest on the host. The former go straight to into, if that is on the table's device and all results fit.
// If that device is the host, so do the rest, unless the caller wants to read the ids.
func (c *Call) allocate(into device.Span) (err error) {
	if err := c.declare(); err != nil {
		return err
	}
	gpu := c.table.storage.GPU()
	direct := into.Size > 0 && into.GPU == gpu && c.place(into)
	c.Placed = direct && gpu != nil
	restToo := gpu == nil && !c.IDsOnHost
	for i := range c.Out {
		if !c.Out.Has(i) {
			continue
		}
		onDevice := c.table.columns.IsGathered(i) || c.isMadeOnGPU(i)
		if direct && (onDevice || restToo) {
			continue
		}
		out, place, target := &c.Out[i], gpu, c.Out[i].Span
		if !onDevice {
			place = nil
		}
		if c.Targets != nil && c.Targets[i].Size > 0 && c.Targets[i].GPU == place {
			out.Span = c.Targets[i].Span
			continue
		}
		if *out, err = c.work.Array(place, out.DType, out.Shape); err != nil {
			return err
		}
		if c.Placed { // uploaded by the gather, so the op must fill it in before that
			c.tx.Read(device.Whole(out.Span, target))
		}
	}
	return nil
}

// place gives each result its part of into, and reports whether all fit.
func (c *Call) place(into device.Span) bool {
	end := 0
	for i := range c.Out {
		if out := &c.Out[i]; c.Out.Has(i) {
			start := NextOffset(end)
			size, ok := tensor.Spec{DType: out.DType, Shape: out.Shape}.Size()
			if !ok || size > into.Size-start {
				return false
			}
			end = start + size
			out.Span = into.Slice(start, end)
		}
	}
	return true
}

// result returns the elements of a result in host memory. A result that is not given has none.
func result[T any](c *Call, i int) []T { return elem.View[T](c.Out[i].Host) }

// fillHeld sets a result of bools to whether each slot is a row's.
func (c *Call) fillHeld(i int, slots []rows.Slot) {
	held := result[bool](c, i)
	for i, slot := range slots[:len(held)] {
		held[i] = slot != rows.None
	}
}

// fillKept fills in the results that parts keep.
func (c *Call) fillKept(slots []rows.Slot) {
	for i, part := range c.table.values {
		if part != nil && c.Out.Has(i) {
			part.Get(slots, c.Out[i].Host)
		}
	}
}
