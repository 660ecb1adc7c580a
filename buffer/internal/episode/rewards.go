package episode

import (
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// Rewards are a batch's rewards, with any number of elements for each row. Without data, each is 0.
type Rewards struct {
	DType tensor.DType
	Data  []byte
}

// float32s returns the rewards of n rows if each is one float32, as they usually are.
func (r Rewards) float32s(n int) ([]float32, bool) {
	if r.DType != tensor.Float32 || len(r.Data) != 4*n {
		return nil, false
	}
	return elem.View[float32](r.Data), true
}

// sumRows fills into with the sum of each row's elements, from one of the batch's n rows on.
func (r Rewards) sumRows(from, n int, into []float64) {
	if len(r.Data) == 0 {
		clear(into)
		return
	}
	width := len(r.Data) / n
	rowSums[r.DType](r.Data[from*width:][:len(into)*width], into)
}

var rowSums = [...]func(data []byte, into []float64){
	tensor.Bool: sumNumbers[uint8], tensor.Uint8: sumNumbers[uint8], tensor.Int8: sumNumbers[int8],
	tensor.Uint16: sumNumbers[uint16], tensor.Int16: sumNumbers[int16], tensor.Uint32: sumNumbers[uint32], tensor.Int32: sumNumbers[int32],
	tensor.Uint64: sumNumbers[uint64], tensor.Int64: sumNumbers[int64], tensor.Float32: sumNumbers[float32], tensor.Float64: sumNumbers[float64],
	tensor.Float16: sumHalves[elem.Float16], tensor.BFloat16: sumHalves[elem.BFloat16],
}

func sumNumbers[T uint8 | int8 | uint16 | int16 | uint32 | int32 | uint64 | int64 | float32 | float64](data []byte, into []float64) {
	sumEach(elem.View[T](data), into, func(x T) float64 { return float64(x) })
}

func sumHalves[T interface{ Float32() float32 }](data []byte, into []float64) {
	sumEach(elem.View[T](data), into, func(x T) float64 { return float64(x.Float32()) })
}

func sumEach[T any](values []T, into []float64, widen func(T) float64) {
	width := len(values) / len(into)
	for i := range into {
		sum := 0.0
		for _, x := range values[i*width:][:width] {
			sum += widen(x)
		}
		into[i] = sum
	}
}
