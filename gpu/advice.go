//go:build cuda

package gpu

// #include <cuda.h>
import "C"

import (
	"errors"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/fault"
)

const (
	fullCard = "the GPU's memory is full: see what holds it with `nvidia-smi`, and free some or choose another GPU. " +
		"JAX takes 75% at its start unless XLA_PYTHON_CLIENT_PREALLOCATE=false"
	exclusiveMode = "the GPU is in exclusive compute mode, and another process has it: " +
		"choose another GPU, share this one through MPS, or as root run `nvidia-smi --compute-mode=DEFAULT`"
	prohibitedMode = "the GPU's compute mode prohibits all use: " +
		"choose another GPU, or as root run `nvidia-smi --compute-mode=DEFAULT`"
)

// advice gives the cause and the remedy for the errors that are known to occur when a GPU is opened.
var advice = map[C.CUresult]string{
	C.CUDA_ERROR_NO_DEVICE: "no GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, " +
		"and in a container pass the GPU in, as with `docker run --gpus all`",
	C.CUDA_ERROR_STUB_LIBRARY: "libcuda.so.1 is the CUDA toolkit's stub, and not a driver: " +
		"take the toolkit's stubs folder out of LD_LIBRARY_PATH",
	C.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "libcuda.so.1 and the NVIDIA kernel module are of different versions: " +
		"reboot if the driver was upgraded, or take another libcuda.so.1 out of LD_LIBRARY_PATH",
	C.CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE: "libcuda.so.1 is a forward-compatibility library that this GPU does not support: " +
		"remove the cuda-compat package, or upgrade the driver",
	C.CUDA_ERROR_JIT_COMPILER_NOT_FOUND: "the driver's PTX compiler, libnvidia-ptxjitcompiler.so.1, is missing: " +
		"install it in the driver's version, or in a container put `compute` in NVIDIA_DRIVER_CAPABILITIES",
	C.CUDA_ERROR_JIT_COMPILATION_DISABLED: "the driver may not compile PTX: unset CUDA_DISABLE_PTX_JIT",
	C.CUDA_ERROR_DEVICE_UNAVAILABLE:       "the GPU is busy or unavailable: see what uses it with `nvidia-smi`, or choose another GPU",
	C.CUDA_ERROR_OUT_OF_MEMORY:            fullCard,
}

// openError explains a driver error that came while opening a GPU. It returns nil for nil.
func openError(doing string, err error) error {
	if err == nil {
		return nil
	}
	status, _ := fromCU(cu.Success, err)
	text, known := advice[status]
	if !known {
		text = "the NVIDIA driver failed: check that `nvidia-smi` works, and look for NVRM in the kernel's log"
	}
	return openErrorWith(text, doing, err)
}

func openErrorWith(text, doing string, err error) error {
	code := fault.Invalid
	if errors.Is(err, cu.OutOfMemory) {
		code = fault.OutOfSpace
	}
	return code.Errorf("%s (%s while %s)", text, errorName(err), doing)
}

// contextError explains a failure to make a context. It reads the compute mode, because drivers return various errors,
// even CUDA_ERROR_UNKNOWN, when the mode forbids a context.
func contextError(handle cu.Device, err error) error {
	const doing = "making a context"
	mode, _ := handle.Attribute(cu.ComputeMode) // without the mode, the error alone is explained
	switch {
	case mode == C.CU_COMPUTEMODE_PROHIBITED:
		return openErrorWith(prohibitedMode, doing, err)
	case mode == C.CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !errors.Is(err, cu.OutOfMemory):
		return openErrorWith(exclusiveMode, doing, err)
	}
	return openError(doing, err)
}
