//go:build cuda

// Package sim lets tests tell the simulated driver from a real one, and steer it.
package sim

/*
#cgo LDFLAGS: -ldl
#include <cuda.h>
#include <dlfcn.h>
#include "../../cudasim/control.h"

// Package gpu loads the driver late and privately, so this opens the same library for itself.
static void* find(const char* name) {
	void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	return driver ? dlsym(driver, name) : 0;
}

static int present(void) { return find("cudasim_fail") != 0; }

static void fail(long nth, int code) {
	((__typeof__(&cudasim_fail))find("cudasim_fail"))(nth, code);
}

static void stall(int on) { ((__typeof__(&cudasim_stall))find("cudasim_stall"))(on); }

static struct cudasim_counters count(void) {
	return ((__typeof__(&cudasim_count))find("cudasim_count"))();
}
*/
import "C"

// Failure is a result that a driver call can be made to give.
type Failure int

// The failures.
const (
	OutOfMemory Failure = C.CUDA_ERROR_OUT_OF_MEMORY
	BadValue    Failure = C.CUDA_ERROR_INVALID_VALUE
	Crash       Failure = C.CUDA_ERROR_ILLEGAL_ADDRESS // also ends the context
)

// Counters describe all the simulated devices together.
type Counters struct {
	// Since the process started.
	Calls, Allocations, Launches, Waits                int
	Uploads, UploadedBytes, Downloads, DownloadedBytes int
	// Now.
	Contexts, DeviceBytes, PinnedBytes int
}

// Present reports whether the driver is the simulated one. The other functions need it to be.
func Present() bool { return C.present() != 0 }

// Fail makes the nth driver call from now fail; 0 cancels.
func Fail(nth int, failure Failure) { C.fail(C.long(nth), C.int(failure)) }

// Stall makes every wait block until resume is called, as on a GPU that is busy with another process.
func Stall() (resume func()) {
	C.stall(1)
	return func() { C.stall(0) }
}

// Count returns the driver's counters.
func Count() Counters {
	c := C.count()
	return Counters{
		Calls: int(c.calls), Allocations: int(c.allocations), Launches: int(c.launches), Waits: int(c.waits),
		Uploads: int(c.uploads), UploadedBytes: int(c.uploaded_bytes), Downloads: int(c.downloads), DownloadedBytes: int(c.downloaded_bytes),
		Contexts: int(c.contexts), DeviceBytes: int(c.device_bytes), PinnedBytes: int(c.pinned_bytes),
	}
}
