//go:build cuda

package gpu

/*
#include <cuda.h>

static CUmemAllocationProp shareable(int ordinal) {
	return (CUmemAllocationProp){
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
	};
}

static CUresult describe(int ordinal, CUuuid* uuid, size_t* granule) {
	CUmemAllocationProp properties = shareable(ordinal);
	CUdevice device;
	CUresult status = cuDeviceGet(&device, ordinal);
	if (!status) status = cuDeviceGetUuid_v2(uuid, device);
	return status ? status : cuMemGetAllocationGranularity(granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
}

// The mapping keeps the memory alive, so its handle is released at once. A failure leaves nothing behind.
static CUresult share(int ordinal, size_t size, CUdeviceptr* address, int* file) {
	CUmemAllocationProp properties = shareable(ordinal);
	CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
	CUmemGenericAllocationHandle memory;
	CUresult status = cuMemCreate(&memory, size, &properties, 0);
	if (status) return status;
	if (!(status = cuMemAddressReserve(address, size, 0, 0, 0))) {
		if (!(status = cuMemMap(*address, size, 0, memory, 0))) {
			status = cuMemSetAccess(*address, size, &access, 1);
			if (!status) status = cuMemExportToShareableHandle(file, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
			if (status) cuMemUnmap(*address, size);
		}
		if (status) cuMemAddressFree(*address, size);
	}
	cuMemRelease(memory);
	return status;
}
*/
import "C"

import (
	"cmp"
	"encoding/hex"
	"errors"
	"os"
	"unsafe"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Memory is shared through the driver's virtual-memory calls, because cuIpcGetMemHandle has two faults: freeing
// memory that a client has open is undefined, and a handle can expose other allocations from the same block.
var _ device.Sharer = (*card)(nil)

func (c *card) Sharing() (uuid string, granule int, err error) {
	var id C.CUuuid
	var size C.size_t
	err = c.callToShare(func() C.CUresult { return C.describe(C.int(c.ordinal), &id, &size) })
	return hex.EncodeToString(unsafe.Slice((*byte)(unsafe.Pointer(&id)), C.sizeof_CUuuid)), int(size), err
}

func (c *card) Share(size int, pattern []byte) (device.Span, *os.File, error) {
	var address C.CUdeviceptr
	var descriptor C.int
	share := func() C.CUresult { return C.share(C.int(c.ordinal), C.size_t(size), &address, &descriptor) }
	err := c.callToShare(share)
	if errors.Is(err, fault.OutOfSpace) && c.scratch.trim(0) {
		err = c.callToShare(share)
	}
	if err != nil {
		return device.Span{}, nil, err
	}
	span, file := c.span(uint64(address), size), os.NewFile(uintptr(descriptor), "slot")
	if err := c.initialise(span, pattern); err != nil {
		c.Unshare(span)
		return device.Span{}, nil, errors.Join(err, file.Close())
	}
	return span, file, nil
}

func (c *card) Unshare(span device.Span) {
	address, size := C.CUdeviceptr(span.Address), C.size_t(span.Size)
	c.cleanUp("unmapping shared memory", func() error {
		return result(cmp.Or(C.cuMemUnmap(address, size), C.cuMemAddressFree(address, size)))
	})
}

// callToShare is call, except that a failure does not count as a fault, since a GPU or a container may forbid sharing.
// If the context has really crashed, the next ordinary call reports that.
func (c *card) callToShare(calls func() C.CUresult) error {
	var status C.CUresult
	err := c.call("sharing memory", func() error {
		status = calls()
		return nil
	})
	switch {
	case err != nil || status == C.CUDA_SUCCESS:
		return err
	case status == C.CUDA_ERROR_OUT_OF_MEMORY:
		return fault.OutOfSpace.Errorf("%s has too little free memory to share", c.name)
	}
	return fault.Conflict.Errorf("%s cannot share memory: %s", c.name, errorName(result(status)))
}
