package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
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

// longestElement is more than the JSON of any number, with its comma.
const longestElement = 32

// checkText refuses outputs whose JSON would pass the limit on a reply. It measures only those that might.
func (r *run) checkText() error {
	if !r.asJSON {
		return nil
	}
	limit, most := r.program.replyBytes(), 3.0
	for _, t := range r.result.Outputs {
		text := float64(longestElement + 3*len(t.Shape))
		for _, length := range t.Shape {
			text *= float64(max(length, 1)) // an empty axis still has its brackets
		}
		most += text + float64(len(t.Name)+4)
	}
	if most <= float64(limit) {
		return nil
	}
	if err := r.work.Wait(); err != nil {
		return err
	}
	if left := allowance(limit); tensor.WriteJSON(&left, r.result.Outputs) != nil {
		return fault.TooLarge.Errorf("the reply would take more than the limit of %d bytes as JSON; ask for less, or accept application/x-safetensors", limit)
	}
	return nil
}

// allowance is a writer that takes so many bytes, and keeps none.
type allowance int

func (a *allowance) Write(p []byte) (int, error) {
	if *a -= allowance(len(p)); *a < 0 {
		return 0, fault.TooLarge
	}
	return len(p), nil
}
