// The static libcuda.a that the server links in place of NVIDIA's library, so that it starts with no driver.
// Each function of cuda.h is a jump through a pointer, which gpu/load.go sets when a GPU is first opened.
// internal/recipe compiles this file, and writes functions.h from cuda.h.
#include <cuda.h>

// Every name here is hidden: the real driver may call its own functions by name, and must not find these.
#define HIDDEN __attribute__((visibility("hidden")))

// gorgonia.org/cu calls this as the process starts, and exits if it fails. gpu/load.go calls the real one.
HIDDEN CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }

// On x86-64 the caller removes the arguments, so these can stand in for any function.
static CUresult not_loaded(void) { return CUDA_ERROR_NOT_INITIALIZED; }
static CUresult not_in_driver(void) { return CUDA_ERROR_NOT_FOUND; }

#define FUNCTION(name)                                           \
  __attribute__((used)) static void* target_##name = not_loaded; \
  __asm__(".pushsection .text\n"                                 \
          ".globl " #name "\n"                                   \
          ".hidden " #name "\n"                                  \
          ".type " #name ", @function\n"                         \
          #name ": jmp *target_" #name "(%rip)\n"                \
          ".popsection");
#include "functions.h"
#undef FUNCTION

// Points every jump at the driver's function. find is dlsym. It is passed in so that this archive links in any order with -ldl.
HIDDEN void replayring_bind_jumps(void* driver, void* (*find)(void*, const char*)) {
#define FUNCTION(name) target_##name = find(driver, #name) ?: (void*)not_in_driver;
#include "functions.h"
}
