package host

import (
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// cast converts in to out's dtype, by the rules of device.Cast.
func cast(out, in vector) {
	switch in.dtype {
	case tensor.Bool, tensor.Uint8:
		castFrom[uint8](out, in)
	case tensor.Int8:
		castFrom[int8](out, in)
	case tensor.Uint16:
		castFrom[uint16](out, in)
	case tensor.Int16:
		castFrom[int16](out, in)
	case tensor.Uint32:
		castFrom[uint32](out, in)
	case tensor.Int32:
		castFrom[int32](out, in)
	case tensor.Uint64:
		castFrom[uint64](out, in)
	case tensor.Int64:
		castFrom[int64](out, in)
	case tensor.Float32:
		castFrom[float32](out, in)
	case tensor.Float64:
		castFrom[float64](out, in)
	default:
		castFromHalf(out, in)
	}
}

// castFromHalf converts a 16-bit float through float32, which holds it exactly.
func castFromHalf(out, in vector) {
	var buffer [64]float32
	halves := read[uint16](in)
	for from := 0; from < out.n; from += len(buffer) {
		wide := buffer[:min(len(buffer), out.n-from)]
		for i := range wide {
			if h := halves.at(from + i); in.dtype == tensor.Float16 {
				wide[i] = elem.Float16(h).Float32()
			} else {
				wide[i] = elem.BFloat16(h).Float32()
			}
		}
		castFrom[float32](out.slice(from, len(wide)), vector{start(elem.Bytes(wide)), len(wide), tensor.Float32})
	}
}

func castFrom[S number](out, in vector) {
	switch out.dtype {
	case tensor.Uint8:
		toInteger[uint8, S](out, in)
	case tensor.Int8:
		toInteger[int8, S](out, in)
	case tensor.Uint16:
		toInteger[uint16, S](out, in)
	case tensor.Int16:
		toInteger[int16, S](out, in)
	case tensor.Uint32:
		toInteger[uint32, S](out, in)
	case tensor.Int32:
		toInteger[int32, S](out, in)
	case tensor.Uint64:
		toInteger[uint64, S](out, in)
	case tensor.Int64:
		toInteger[int64, S](out, in)
	case tensor.Float32:
		convert[float32, S](out, in)
	case tensor.Float64:
		convert[float64, S](out, in)
	case tensor.Bool:
		toBool[S](out, in)
	default:
		toHalf[S](out, in)
	}
}

func convert[D, S number](out, in vector) {
	z, a := elements[D](out), read[S](in)
	for i := range z {
		z[i] = D(a.at(i))
	}
}

// toInteger wraps an integer. It truncates and saturates a float, and turns NaN into 0.
func toInteger[D integer, S number](out, in vector) {
	if !in.dtype.IsFloat() {
		convert[D, S](out, in)
		return
	}
	low, high := D(0), ^D(0)
	if high < 0 {
		low = D(1) << (8*elem.Size[D]() - 1)
		high = ^low
	}
	// Check the range here: in Go, the result of converting a float that is out of range depends on the processor.
	z, a := elements[D](out), read[S](in)
	for i := range z {
		switch x := float64(a.at(i)); {
		case x <= float64(low):
			z[i] = low
		case x >= float64(high):
			z[i] = high
		case isNaN(x):
			z[i] = 0
		default:
			z[i] = D(x)
		}
	}
}

func toBool[S number](out, in vector) {
	z, a := elements[bool](out), read[S](in)
	for i := range z {
		z[i] = a.at(i) != 0
	}
}

func toHalf[S number](out, in vector) {
	z, a := elements[uint16](out), read[S](in)
	for i := range z {
		if x := float64(a.at(i)); out.dtype == tensor.Float16 {
			z[i] = uint16(elem.ToFloat16(x))
		} else {
			z[i] = uint16(elem.ToBFloat16(x))
		}
	}
}
