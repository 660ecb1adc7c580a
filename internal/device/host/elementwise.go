package host

import (
	"fmt"
	"math"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// compute runs an op whose inputs share a dtype other than the 16-bit floats, for which see applyToHalves.
// It is a switch because a table of functions would need a copy of the operands for each call, or move them to the heap.
func compute(op device.Op, out vector, in *operands) {
	switch in[0].dtype {
	case tensor.Bool:
		logic(op, out, in)
	case tensor.Uint8:
		numbers[uint8](op, out, in)
	case tensor.Int8:
		numbers[int8](op, out, in)
	case tensor.Uint16:
		numbers[uint16](op, out, in)
	case tensor.Int16:
		numbers[int16](op, out, in)
	case tensor.Uint32:
		numbers[uint32](op, out, in)
	case tensor.Int32:
		numbers[int32](op, out, in)
	case tensor.Uint64:
		numbers[uint64](op, out, in)
	case tensor.Int64:
		numbers[int64](op, out, in)
	case tensor.Float32:
		floats[float32](op, out, in)
	default:
		floats[float64](op, out, in)
	}
}

func logic(op device.Op, out vector, in *operands) {
	z, a, b := elements[uint8](out), read[uint8](in[0]), read[uint8](in[1])
	switch op {
	case device.And:
		for i := range z {
			z[i] = a.at(i) & b.at(i)
		}
	case device.Or:
		for i := range z {
			z[i] = a.at(i) | b.at(i)
		}
	case device.Not:
		for i := range z {
			z[i] = a.at(i) ^ 1
		}
	default:
		numbers[uint8](op, out, in)
	}
}

func floats[T float](op device.Op, out vector, in *operands) {
	if out.dtype == tensor.Bool {
		numbers[T](op, out, in)
		return
	}
	z, a, b := elements[T](out), read[T](in[0]), read[T](in[1])
	switch op {
	case device.Div:
		for i := range z {
			z[i] = a.at(i) / b.at(i)
		}
	case device.Pow:
		for i := range z {
			z[i] = T(pow(float64(a.at(i)), float64(b.at(i))))
		}
	case device.Abs:
		for i := range z {
			z[i] = T(math.Abs(float64(a.at(i))))
		}
	case device.Sqrt:
		for i := range z {
			z[i] = T(math.Sqrt(float64(a.at(i))))
		}
	case device.Exp:
		for i := range z {
			z[i] = T(exp(float64(a.at(i))))
		}
	case device.Log:
		for i := range z {
			z[i] = T(log(float64(a.at(i))))
		}
	default:
		numbers[T](op, out, in)
	}
}

// numbers runs every op on integers, and those on floats that are written the same way.
func numbers[T number](op device.Op, out vector, in *operands) {
	a, b := read[T](in[0]), read[T](in[1])
	if device.Eq <= op && op <= device.Ge {
		compare(op, elements[bool](out), a, b)
		return
	}
	switch z := elements[T](out); op {
	case device.Add:
		for i := range z {
			z[i] = a.at(i) + b.at(i)
		}
	case device.Sub:
		for i := range z {
			z[i] = a.at(i) - b.at(i)
		}
	case device.Mul:
		for i := range z {
			z[i] = a.at(i) * b.at(i)
		}
	case device.Neg:
		for i := range z {
			z[i] = -a.at(i)
		}
	case device.Abs:
		for i := range z {
			x := a.at(i)
			if x < 0 {
				x = -x
			}
			z[i] = x
		}
	case device.Min:
		for i := range z {
			z[i] = least(a.at(i), b.at(i))
		}
	case device.Max:
		for i := range z {
			z[i] = greatest(a.at(i), b.at(i))
		}
	case device.Clip:
		c := read[T](in[2])
		for i := range z {
			z[i] = least(greatest(a.at(i), b.at(i)), c.at(i))
		}
	default:
		panic(fmt.Sprintf("host: op %d does not take %s", op, in[0].dtype))
	}
}

// least is min, except that of 0 and -0 it returns the first, as device.Min requires.
func least[T number](a, b T) T {
	if b < a || isNaN(b) {
		return b
	}
	return a
}

func greatest[T number](a, b T) T {
	if b > a || isNaN(b) {
		return b
	}
	return a
}

func isNaN[T number](x T) bool { return x != x } //nolint:gocritic,staticcheck // only a NaN differs from itself

func compare[T number](op device.Op, z []bool, a, b reader[T]) {
	switch op {
	case device.Eq:
		for i := range z {
			z[i] = a.at(i) == b.at(i)
		}
	case device.Ne:
		for i := range z {
			z[i] = a.at(i) != b.at(i)
		}
	case device.Lt:
		for i := range z {
			z[i] = a.at(i) < b.at(i)
		}
	case device.Le:
		for i := range z {
			z[i] = a.at(i) <= b.at(i)
		}
	case device.Gt:
		compare(device.Lt, z, b, a)
	case device.Ge:
		compare(device.Le, z, b, a)
	}
}

func where(out vector, in *operands) {
	switch out.dtype.Size() {
	case 1:
		choose[uint8](out, in)
	case 2:
		choose[uint16](out, in)
	case 4:
		choose[uint32](out, in)
	default:
		choose[uint64](out, in)
	}
}

func choose[T integer](out vector, in *operands) {
	z, flags, a, b := elements[T](out), read[bool](in[0]), read[T](in[1]), read[T](in[2])
	for i := range z {
		// Loading both first lets the compiler choose without a branch.
		x, y := a.at(i), b.at(i)
		if flags.at(i) {
			y = x
		}
		z[i] = y
	}
}
