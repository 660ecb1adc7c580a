//go:build cuda

package gpu

// #include <cuda.h>
import "C"

import (
	"unsafe"

	"gorgonia.org/cu"
)

// memHostAlloc allocates page-locked host memory, which gorgonia.org/cu can free but not allocate.
func memHostAlloc(size int) ([]byte, error) {
	memory := new(unsafe.Pointer)
	switch status := C.cuMemHostAlloc(memory, C.size_t(size), 0); status {
	case C.CUDA_SUCCESS:
		return unsafe.Slice((*byte)(*memory), size), nil
	case C.CUDA_ERROR_OUT_OF_MEMORY, C.CUDA_ERROR_INVALID_VALUE, C.CUDA_ERROR_OPERATING_SYSTEM: // refusals, not crashes
		return nil, cu.OutOfMemory
	default:
		return nil, result(status)
	}
}
