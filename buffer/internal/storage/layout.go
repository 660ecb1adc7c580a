package storage

import (
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// layout says how a stack's frames lie in its field: as [pixels, stack, planes].
//
// A ring keeps each frame's bytes together. With one pixel so does the field, as in any stack on the first axis,
// and nothing needs rearranging.
type layout struct {
	dtype                 tensor.DType
	pixels, stack, planes int
}

func newLayout(d *schema.FrameGroup, field tensor.Spec) layout {
	elements := device.Array{Shape: field.Shape}.Len()
	l := layout{dtype: field.DType, pixels: 1, stack: d.Stack}
	if d.Axis == schema.LastAxis && d.Stack > 1 {
		l.pixels = elements / field.Shape[len(field.Shape)-1]
	}
	l.planes = elements / (l.pixels * l.stack)
	return l
}

// split returns n stacks with one frame after another, on the device that they are on.
func (l layout) split(work *device.Work, n int, stacks device.Span) (device.Span, error) {
	if l.pixels == 1 {
		return stacks, nil
	}
	frames, err := work.Alloc(stacks.GPU, stacks.Size)
	if err != nil {
		return frames, err
	}
	return frames, work.Transpose(frames, device.Array{DType: l.dtype, Shape: work.Shape(nil, n, l.pixels, l.stack, l.planes), Span: stacks})
}

// joinAfterGather returns where the next gather must put the frames of n stacks, one after another, for it to fill in stacks.
func (l layout) joinAfterGather(tx *state.Tx, n int, stacks device.Span) (device.Span, error) {
	if l.pixels == 1 || n == 0 {
		return stacks, nil
	}
	frames, err := tx.Work.Array(stacks.GPU, l.dtype, tx.Work.Shape(nil, n, l.stack, l.pixels, l.planes))
	if err == nil {
		tx.TransposeAfterGather(stacks, frames)
	}
	return frames.Span, err
}
