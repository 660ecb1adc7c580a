package client

import (
	"reflect"
	"unsafe"

	"github.com/replayring/replayring/tensor"
)

// Batch is the named tensors of a reply. Their memory is the caller's.
type Batch struct {
	Tensors []tensor.Tensor
	// Epoch says which life of a table or variable the ids or the version belong to. Pass it as the parameter epoch
	// with those. If the thing has been made again, the call is refused with Conflict. If the server has lost them,
	// as by restoring a backup, they match nothing. It is EPOCH.TIMELINE or, from a graph or a mix, NAME=EPOCH.TIMELINE
	// for each table.
	Epoch string
}

// Element is a Go type that is a dtype. For float16 and bfloat16, use a tensor's Data.
type Element interface {
	bool | uint8 | int8 | uint16 | int16 | uint32 | int32 | uint64 | int64 | float32 | float64
}

// Tensor returns a tensor that shares the memory of values, which are in row-major order.
// With no shape it is a scalar.
func Tensor[T Element](name string, values []T, shape ...int) tensor.Tensor {
	dtype := dtypeOf[T]()
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*dtype.Size())
	return tensor.Tensor{Name: name, DType: dtype, Shape: shape, Data: data}
}

// Values returns the elements of one of a batch's tensors, in row-major order and sharing its memory.
func Values[T Element](batch Batch, name string) ([]T, error) {
	var others []string
	for _, t := range batch.Tensors {
		if t.Name != name {
			others = append(others, t.Name)
			continue
		}
		if want := dtypeOf[T](); t.DType != want {
			return nil, Invalid.errorf("tensor %q is %s, not %s", name, t.DType, want)
		}
		return elements[T](t), nil
	}
	return nil, NotFound.errorf("no tensor %q among %q", name, others)
}

func elements[T Element](t tensor.Tensor) []T {
	if len(t.Data) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&t.Data[0])), len(t.Data)/t.DType.Size())
}

var dtypes = [...]tensor.DType{
	reflect.Bool: tensor.Bool, reflect.Float32: tensor.Float32, reflect.Float64: tensor.Float64,
	reflect.Uint8: tensor.Uint8, reflect.Uint16: tensor.Uint16, reflect.Uint32: tensor.Uint32, reflect.Uint64: tensor.Uint64,
	reflect.Int8: tensor.Int8, reflect.Int16: tensor.Int16, reflect.Int32: tensor.Int32, reflect.Int64: tensor.Int64,
}

func dtypeOf[T Element]() tensor.DType { return dtypes[reflect.TypeFor[T]().Kind()] }
