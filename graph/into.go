package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
)

// destination is where a route's sample may gather its fields. A sequenced run gathers into memory
// of its own, since its reply is read again to be kept.
func (r *run) destination() device.Span {
	if r.writer != "" {
		return device.Span{}
	}
	return r.into
}

// lay gives each output of a committed run its offset, and returns the bytes that they span.
func (r *Result) lay() (size int) {
	r.Offsets = r.Offsets[:0]
	for i := range r.Outputs {
		offset := buffer.NextOffset(size)
		r.Offsets, size = append(r.Offsets, offset), offset+r.size(i)
	}
	return size
}

func (r *Result) size(output int) int {
	t := &r.Outputs[output]
	size := t.DType.Size()
	for _, length := range t.Shape {
		size *= length
	}
	return size
}

// place copies to the request's span those outputs that are not there yet, if all of them fit.
func (r *run) place() error {
	result := &r.result
	result.Size = result.lay()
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
