//go:build cuda

package gpu

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// conversion is Conversion in kernels/conversion.cuh.
type conversion struct {
	out, in, count uint64
	to, from       uint32
}

func (s *stream) Convert(conversions []device.Conversion, misfit device.Span) error {
	descriptors, longest := make([]conversion, len(conversions)), 0
	for i, c := range conversions {
		c.Out.Shape = c.In.Shape
		if err := s.checkArrays(c.Out, c.In); err != nil {
			return err
		}
		count := c.In.Len()
		descriptors[i] = conversion{c.Out.Address, c.In.Address, uint64(count), uint32(c.Out.DType), uint32(c.In.DType)}
		longest = max(longest, count)
	}
	if err := s.check(misfit, misfit.Size); err != nil {
		return err
	}
	if err := s.setDescriptors(elem.Bytes(descriptors)); err != nil {
		return err
	}
	var flag uint64
	if misfit.Size > 0 {
		if err := s.zero(misfit); err != nil {
			return err
		}
		flag = misfit.Address
	}
	if longest == 0 {
		return nil
	}
	return s.launch(s.card.kernels.conversion, longest, s.descriptors.address, uint64(len(descriptors)), flag)
}
