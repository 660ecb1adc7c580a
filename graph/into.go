package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// destination is where a route's sample may gather its fields. A sequenced run gathers into memory
// of its own, because its reply is copied to the retry cache and the client could change Into meanwhile.
func (r *run) destination() device.Span {
	if r.writer != "" {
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
