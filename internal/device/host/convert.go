package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

func (s *stream) Convert(conversions []device.Conversion, misfit device.Span) error {
	clear(misfit.Host)
	for _, c := range conversions {
		in := tensor.Tensor{DType: c.In.DType, Shape: c.In.Shape, Data: c.In.Host}
		if in.DType == tensor.Bool {
			in.Data = make([]byte, c.In.Size)
			for i, b := range c.In.Host {
				in.Data[i] = min(b, 1)
			}
		}
		out, refusal := tensor.Convert(in, c.Out.DType)
		if refusal != nil && misfit.Size > 0 {
			misfit.Host[0] = 1
		}
		copy(c.Out.Host, out.Data)
	}
	return nil
}
