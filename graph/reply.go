package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// produce runs the steps, and starts the outputs on their way to the host.
func (r *run) produce() error {
	if err := r.runTimed(); err != nil {
		return err
	}
	outputs, size := r.result.Outputs[:0], 0
	for i := range r.program.outputs {
		out := &r.program.outputs[i]
		value := &r.registers[out.register]
		if r.omit[i] || value.DType == 0 {
			continue
		}
		if size += value.Size; size > r.program.replyBytes() {
			return buffer.ReplyTooLarge(size, r.program.replyBytes())
		}
		data, err := r.fetch(value.Span)
		if err != nil {
			return err
		}
		outputs = append(outputs, tensor.Tensor{Name: out.name, DType: value.DType, Shape: value.Shape, Data: data})
	}
	r.result.Outputs = outputs
	return r.checkText()
}

// fetch returns an output on the host, or nil if it is already where the request wants it.
func (r *run) fetch(span device.Span) ([]byte, error) {
	if r.into.Contains(span) {
		return nil, nil
	}
	span, err := r.tx.Detach(span)
	if err != nil {
		return nil, err
	}
	return r.work.Download(span)
}

// destination is where a route's sample may gather its fields. A run whose reply is kept for retries gathers
// into memory of its own, because the client could change Into before the reply is copied.
func (r *run) destination() device.Span {
	if r.keepsReply {
		return device.Span{}
	}
	return r.into
}

// place gives each output its offset in the request's Into. If all fit, it copies those that are not there yet.
func (r *run) place() error {
	result := &r.result
	result.Offsets, result.Size = result.Offsets[:0], 0
	for _, out := range result.Outputs {
		offset := buffer.NextOffset(result.Size)
		size, _ := tensor.Spec{DType: out.DType, Shape: out.Shape}.Size() // an output that is in place has no Data
		result.Offsets, result.Size = append(result.Offsets, offset), offset+size
	}
	if result.Placed = r.into.Size > 0 && result.Size <= r.into.Size; !result.Placed || r.call.Placed {
		return nil
	}
	r.columns = r.columns[:0]
	for i, out := range result.Outputs {
		if to := r.into.Slice(result.Offsets[i], result.Offsets[i]+len(out.Data)); to.GPU == nil {
			copy(to.Host, out.Data)
		} else {
			r.columns = append(r.columns, device.Whole(device.HostSpan(out.Data), to))
		}
	}
	// The run has committed, so a GPU with no room for the copy must not fail it. The caller still has the Data.
	result.Placed = r.work.Gather(r.columns) == nil
	return r.engine.stopOn(r.work.Wait())
}
