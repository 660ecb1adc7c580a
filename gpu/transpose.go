//go:build cuda

package gpu

import "github.com/replayring/replayring/internal/device"

// Transpose is the elementwise kernel's copy, with the strides of the input's middle axes swapped.
func (s *stream) Transpose(out device.Span, in device.Array) error {
	count := in.Len()
	if err := s.checkArrays(device.Array{DType: in.DType, Shape: in.Shape, Span: out}, in); err != nil || count == 0 {
		return err
	}
	outer, a, b, inner := in.Shape[0], in.Shape[1], in.Shape[2], in.Shape[3]
	s.addAxis(inner, [3]uint64{1})
	s.addAxis(a, [3]uint64{uint64(b * inner)})
	s.addAxis(b, [3]uint64{uint64(inner)})
	s.addAxis(outer, [3]uint64{uint64(a * b * inner)})
	w, err := s.sendAxes()
	if err != nil {
		return err
	}
	return s.launch(s.card.kernels.elementwise, count,
		uint64(device.Cast), uint64(in.DType), uint64(in.DType), uint64(count), out.Address, in.Address, 0, 0,
		s.descriptors.address, w.innerAxes, w.outer[0], w.outer[1], w.outer[2])
}
