//go:build cuda

package gpu

// #include <cuda.h>
import "C"

import (
	"errors"
	"fmt"

	"gorgonia.org/cu"
)

// cuError constrains a type parameter to the type of gorgonia.org/cu's errors, which it does not export.
type cuError interface {
	~int
	error
}

// toCU and fromCU convert to and from that type. Pass cu.Success as the first argument, from which Go infers T.
func toCU[T cuError](_ T, status C.CUresult) error { return T(status) }

func fromCU[T cuError](_ T, err error) (C.CUresult, bool) {
	status, ok := errors.AsType[T](err)
	return C.CUresult(status), ok
}

// result turns the status of a direct driver call into the error that gorgonia.org/cu would give, or nil.
func result(status C.CUresult) error {
	if status == C.CUDA_SUCCESS {
		return nil
	}
	return toCU(cu.Success, status)
}

// errorName returns the driver's name for its error, such as CUDA_ERROR_ILLEGAL_ADDRESS, or the text of any other.
func errorName(err error) string {
	status, ok := fromCU(cu.Success, err)
	if !ok {
		return err.Error()
	}
	name := new(*C.char)
	if result(C.cuGetErrorName(status, name)) != nil {
		return fmt.Sprintf("CUDA error %d, which the driver cannot name", status)
	}
	return C.GoString(*name)
}
