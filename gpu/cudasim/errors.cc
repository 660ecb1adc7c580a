// The names of results. As in the real driver, asking needs neither cuInit nor a context.
#include "driver.h"

#define NAMED(result) {result, #result}

EXPORT CUresult cuGetErrorName(CUresult result, const char** name) {
  static const std::map<CUresult, const char*> names = {
      NAMED(CUDA_SUCCESS),
      NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED),
      NAMED(CUDA_ERROR_DEVICE_UNAVAILABLE),
      NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAMED(CUDA_ERROR_ILLEGAL_STATE),
      NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_INVALID_DEVICE),
      NAMED(CUDA_ERROR_INVALID_HANDLE),
      NAMED(CUDA_ERROR_INVALID_PTX),
      NAMED(CUDA_ERROR_INVALID_VALUE),
      NAMED(CUDA_ERROR_JIT_COMPILER_NOT_FOUND),
      NAMED(CUDA_ERROR_MISALIGNED_ADDRESS),
      NAMED(CUDA_ERROR_NOT_FOUND),
      NAMED(CUDA_ERROR_NOT_INITIALIZED),
      NAMED(CUDA_ERROR_NOT_READY),
      NAMED(CUDA_ERROR_NOT_SUPPORTED),
      NAMED(CUDA_ERROR_NO_DEVICE),
      NAMED(CUDA_ERROR_OUT_OF_MEMORY),
      NAMED(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH),
      NAMED(CUDA_ERROR_UNKNOWN),
      NAMED(CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
  };
  auto found = names.find(result);
  *name = found == names.end() ? nullptr : found->second;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
