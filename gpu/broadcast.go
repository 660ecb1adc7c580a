//go:build cuda

package gpu

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// axis is Axis in kernels/broadcast.cuh: an axis of the output, and how many elements
// a step along it moves in each input.
type axis struct {
	size   uint64
	stride [3]uint64
}

// axisArguments is the part of a list of axes that a kernel takes as arguments: the number of inner axes, which are in
// s.descriptors, and the outermost axis's strides. So a launch with one axis uploads nothing.
type axisArguments struct {
	innerAxes uint64
	outer     [3]uint64
}

// addAxis adds an axis outside those in s.axes. If it is contiguous with the last one in every input,
// the two are merged, which spares every thread a division.
func (s *stream) addAxis(size int, stride [3]uint64) {
	if size == 1 {
		return
	}
	if len(s.axes) > 0 {
		last := &s.axes[len(s.axes)-1]
		if stride == [3]uint64{last.size * last.stride[0], last.size * last.stride[1], last.size * last.stride[2]} {
			last.size *= uint64(size)
			return
		}
	}
	s.axes = append(s.axes, axis{uint64(size), stride})
}

// addBroadcastAxes adds shape's axes, innermost first, and leaves out the last skip of them.
// An input's stride is 0 along an axis on which it is broadcast.
func (s *stream) addBroadcastAxes(shape []int, skip int, in ...device.Array) {
	dense := [3]uint64{1, 1, 1}
	for back := 1; back <= len(shape); back++ {
		var stride [3]uint64
		for i, input := range in {
			if own := len(input.Shape) - back; own >= 0 && input.Shape[own] != 1 {
				stride[i] = dense[i]
				dense[i] *= uint64(input.Shape[own])
			}
		}
		if back > skip {
			s.addAxis(shape[len(shape)-back], stride)
		}
	}
}

// sendAxes uploads the added axes for the next launches, and starts a new list.
func (s *stream) sendAxes() (axisArguments, error) {
	axes := s.axes
	s.axes = s.axes[:0]
	if len(axes) == 0 {
		return axisArguments{}, nil
	}
	inner := len(axes) - 1
	return axisArguments{uint64(inner), axes[inner].stride}, s.setDescriptors(elem.Bytes(axes[:inner]))
}
