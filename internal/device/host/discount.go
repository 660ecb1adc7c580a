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
		if out.Shape[1] == 1 {
			discountScalars(elem.View[float32](out.Host), elem.View[float32](in.Host), ends, gamma)
			break
		}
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

// discountScalars is discount for the usual reward, without a call for each value.
func discountScalars(sums, values []float32, ends []int, gamma float64) {
	start := 0
	for i, end := range ends {
		sum, factor := 0.0, 1.0
		for _, value := range values[start:end] {
			sum += float64(factor * float64(value))
			factor *= gamma
		}
		sums[i], start = float32(sum), end
	}
}
