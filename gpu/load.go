//go:build cuda

package gpu

/*
#cgo LDFLAGS: -ldl
#include <cuda.h>
#include <dlfcn.h>

void replayring_bind_jumps(void* driver, void* (*find)(void*, const char*)); // in loader/jumps.c

// Returns why the library cannot be loaded, or else null with the result of its cuInit in status.
static const char* load(CUresult* status) {
	void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	CUresult (*init)(unsigned) = driver ? dlsym(driver, "cuInit") : 0;
	if (!init) return dlerror();
	replayring_bind_jumps(driver, dlsym);
	*status = init(0);
	return 0;
}
*/
import "C"

import (
	"runtime"
	"sync"

	"github.com/replayring/replayring/internal/fault"
)

// loadDriver loads and initialises the driver, whose functions all fail until then.
// It tries only once in a process.
var loadDriver = sync.OnceValue(func() error {
	runtime.LockOSThread() // dlerror's text belongs to the thread
	defer runtime.UnlockOSThread()
	var status C.CUresult
	if reason := C.load(&status); reason != nil {
		return fault.Invalid.Errorf("there is no NVIDIA driver (%s): install driver %d or later, "+
			"or in a container pass the GPU in, as with `docker run --gpus all`", C.GoString(reason), oldestDriver)
	}
	return openError("starting the driver", result(status))
})
