package graph

import (
	"math"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// draw lays out the batch, and has each table gather its rows straight into it. Only what is made on
// another device than the batch's is copied. Shapes come first, so that a mix which cannot work does not wait.
// A batch with ragged fields has no layout until its rows are drawn, so all of that is copied.
func (m *mix) draw(r *run) error {
	columns := 0
	for _, part := range m.parts {
		columns += len(part.rows.Columns())
	}
	free, rows := r.blankOperands(3*columns), 0
	none := free[2*columns:]
	for i := range m.parts {
		d, count := &r.draws[i], len(m.parts[i].rows.Columns())
		d.first, d.out, d.targets, free = rows, free[:count], free[count:2*count], free[2*count:]
		if err := m.sample(r, i, none[:count], d.targets, r.tx.Declare); err != nil {
			return err
		}
		rows += d.params.Draws()
	}
	batch := r.registers[len(m.outputs):]
	if err := m.declare(r, batch, rows); err != nil {
		return err
	}
	isRagged := m.hasRagged(batch)
	if !isRagged {
		if err := m.allocate(r, batch); err != nil {
			return err
		}
	}
	for i := range m.parts {
		if !isRagged {
			m.aim(r, i, batch)
		}
		if err := m.sample(r, i, none[:len(r.draws[i].out)], r.draws[i].out, r.tx.Do); err != nil {
			return err
		}
	}
	if isRagged {
		m.countSteps(r, batch)
		if err := m.allocate(r, batch); err != nil {
			return err
		}
	}
	return m.complete(r, batch)
}

// sample declares or makes the sample of one place.
func (m *mix) sample(r *run, place int, in, out buffer.Batch, do func(*buffer.Table, *buffer.Call) error) error {
	part, d := &m.parts[place], &r.draws[place]
	skip, err := device.Scratch[bool](&r.work, len(out))
	if err != nil {
		return err
	}
	for k, c := range part.columns {
		if c >= 0 {
			skip[c] = r.omit[k] && m.outputs[k].name != d.terminated
		}
	}
	r.call = buffer.Call{Op: buffer.Sample, Params: &d.params, In: in, Skip: skip, Out: out, Targets: d.targets, ReplyBytes: m.replyBytes()}
	return do(part.rows, &r.call)
}

// declare sets the dtype and the shape of each tensor that the batch has. A ragged field's first axis is set later.
func (m *mix) declare(r *run, batch buffer.Batch, rows int) error {
	for k, out := range m.outputs[:m.tableTensor()] {
		var giver, other *mixPart
		for i := 0; i < len(m.parts) && !r.omit[k]; i++ {
			part, whole := &m.parts[i], &batch[k]
			if c := part.columns[k]; c < 0 || !r.draws[i].targets.Has(c) {
				other = part
			} else if own := &r.draws[i].targets[c]; giver == nil {
				giver, whole.DType, whole.Shape = part, own.DType, r.work.Shape(own.Shape)
				whole.Shape[0] = rows
			} else if err := m.checkForms(k, giver, part); err != nil {
				return err
			} else if own.DType != whole.DType || !slices.Equal(own.Shape[1:], whole.Shape[1:]) {
				return fault.Invalid.Errorf("each draw's %q is %s %v from %s and %s %v from %s; a mix needs the same windows and steps, and leaves out a field "+
					"that is not in its fields", out.name, whole.DType, whole.Shape[1:], giver.label(), own.DType, own.Shape[1:], part.label())
			}
		}
		switch {
		case giver == nil || other == nil || m.canFill(k):
		case out.name == "_group" || out.name == "_version": // like a field, they come only if every table has them
			batch[k] = device.Array{}
		default:
			return fault.Invalid.Errorf("%s gives %q, and %s has nothing to go with it", giver.label(), out.name, other.label())
		}
	}
	batch[m.tableTensor()] = device.Array{DType: tensor.Int64, Shape: r.work.Shape(nil, rows)}
	return nil
}

// canFill reports whether a tensor has a right value for the rows of a table that does not give it. See fill.
func (m *mix) canFill(k int) bool {
	kind, field, _ := strings.Cut(m.outputs[k].name, ".")
	return k == buffer.DiscountColumn || (kind == "_mask" || kind == "_has") && field != "" && m.shared[m.byName[field]]
}

// allocate gives the batch its memory. That is the request's Into, if all fits and the tables can gather there.
func (m *mix) allocate(r *run, batch buffer.Batch) (err error) {
	end, total := 0, 0
	for k := range batch {
		if !batch.Has(k) {
			continue
		}
		size, ok := tensor.Spec{DType: batch[k].DType, Shape: batch[k].Shape}.Size()
		if !ok || size > math.MaxInt-total {
			size = math.MaxInt - total
		}
		if total += size; total > m.replyBytes() {
			return buffer.ReplyTooLarge(total, m.replyBytes())
		}
		batch[k].Size, end = size, buffer.NextOffset(end)+size
	}
	into := r.destination()
	isDirect := into.GPU == m.gpu && end <= into.Size
	end = 0
	for k := range batch {
		if !batch.Has(k) {
			continue
		}
		start, home := buffer.NextOffset(end), m.gpu
		end = start + batch[k].Size
		if k < buffer.FirstField || k == m.tableTensor() || m.outputs[k].about != nil {
			home = nil
		}
		if isDirect && batch[k].Size > 0 && (k != buffer.IDColumn || !r.idsOnHost) {
			batch[k].Span = into.Slice(start, end)
		} else if batch[k].Span, err = r.work.Alloc(home, batch[k].Size); err != nil {
			return err
		}
	}
	return nil
}

// share returns the part of one of the batch's tensors that has the rows of one place.
func (d *mixDraw) share(whole *device.Array) device.Span {
	width := whole.Size / max(whole.Shape[0], 1)
	return whole.Slice(d.first*width, (d.first+d.params.Draws())*width)
}

// aim points a place's results at the batch. A flag that will be read is not among them, since a client may write to Into.
func (m *mix) aim(r *run, place int, batch buffer.Batch) {
	d := &r.draws[place]
	for k, c := range m.parts[place].columns {
		if c >= 0 && batch.Has(k) && m.outputs[k].name != d.terminated {
			d.targets[c].Span = d.share(&batch[k])
		}
	}
}

// complete copies into the batch what the tables have not put there themselves, in one launch.
func (m *mix) complete(r *run, batch buffer.Batch) (err error) {
	r.columns = r.columns[:0]
	for k := range batch {
		for i, end := 0, 0; i < len(m.parts) && batch.Has(k); i++ {
			var from device.Span
			if d, c := &r.draws[i], m.parts[i].columns[k]; c >= 0 && d.out.Has(c) {
				from = d.out[c].Span
			} else if size := d.share(&batch[k]).Size; size > 0 {
				if from, err = m.fill(r, i, k, size); err != nil {
					return err
				}
			}
			if from.Size == 0 {
				continue
			}
			to := batch[k].Slice(end, end+from.Size)
			end += from.Size
			if from.GPU != nil {
				if from, err = r.work.Move(from, to.GPU); err != nil {
					return err
				}
			}
			switch {
			case to.Contains(from):
			case to.GPU == nil:
				copy(to.Host, from.Host)
			default:
				r.columns = append(r.columns, device.Whole(from, to))
			}
		}
	}
	return r.work.Gather(r.columns)
}

// fill makes size bytes of a tensor that a place's sample does not give.
func (m *mix) fill(r *run, place, k, size int) (device.Span, error) {
	d := &r.draws[place]
	rows := r.work.Shape(nil, d.params.Draws())
	if k == m.tableTensor() {
		places, err := r.integers(rows, int64(place))
		return places.Span, err
	}
	filled, err := r.work.Alloc(nil, size)
	if err != nil {
		return filled, err
	}
	if k != buffer.DiscountColumn { // a _mask or a _has: the field came whole from the drawn row
		elem.Repeat(filled.Host, []byte{1})
		return filled, nil
	}
	if elem.Repeat(filled.Host, elem.Bytes([]float32{float32(d.gamma)})); d.terminated == "" {
		return filled, nil
	}
	columns := m.parts[place].columns
	if mask, known := m.byName["_mask."+d.terminated]; known && columns[mask] >= 0 && d.out.Has(columns[mask]) {
		return filled, fault.Invalid.Errorf("%s: steps of %q leave no one flag for _discount; give the table n_step=1", m.parts[place].label(), d.terminated)
	}
	ended := d.out[columns[m.byName[d.terminated]]]
	ended.Shape = rows
	if ended, err = r.work.Cast(ended, tensor.Bool); err != nil {
		return filled, err
	}
	zero := device.Array{DType: tensor.Float32, Span: device.HostSpan(elem.Make(4))}
	discounts, err := r.launch(&chooseFloat, []device.Array{ended, zero, {DType: tensor.Float32, Shape: rows, Span: filled}})
	return discounts.Span, err
}

var chooseFloat = elementwise(device.Where, tensor.Float32)
