package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

func (s *stream) Discount(out, in device.Array, ends []int, gamma float64) error {
	switch in.DType {
	case tensor.Float16:
		discount(out, in, ends, gamma, func(h elem.Float16) float64 { return float64(h.Float32()) }, elem.ToFloat16)
	case tensor.BFloat16:
		discount(out, in, ends, gamma, func(h elem.BFloat16) float64 { return float64(h.Float32()) }, elem.ToBFloat16)
	case tensor.Float32:
		discount(out, in, ends, gamma, func(x float32) float64 { return float64(x) }, func(x float64) float32 { return float32(x) })
	default:
		same := func(x float64) float64 { return x }
		discount(out, in, ends, gamma, same, same)
	}
	return nil
}

func discount[T any](out, in device.Array, ends []int, gamma float64, widen func(T) float64, narrow func(float64) T) {
	sums, values, width := elem.View[T](out.Host), elem.View[T](in.Host), out.Shape[1]
	start := 0
	for i, end := range ends {
		for j := range width {
			sum, factor := 0.0, 1.0
			for row := start; row < end; row++ {
				sum += float64(factor * widen(values[row*width+j])) // the conversion forbids a fused multiply-add
				factor *= gamma
			}
			sums[i*width+j] = narrow(sum)
		}
		start = end
	}
}
