//go:build cuda

package gpu

// #include <cuda.h>
import "C"

import (
	"errors"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/fault"
)

// block is one allocation from the driver, or a part of one: device memory at address, or pinned host memory.
type block struct {
	address uint64
	host    []byte
	size    int
}

func (b block) slice(from, to int) block {
	if b.host != nil {
		return block{host: b.host[from:to:to], size: to - from}
	}
	return block{address: b.address + uint64(from), size: to - from}
}

func (b block) pointer() unsafe.Pointer { return unsafe.Pointer(&b.host[0]) }

func (c *card) allocateDevice(size int) (block, error) {
	var address cu.DevicePtr
	err := c.allocate(&c.scratch, func() (err error) {
		if address, err = cu.MemAlloc(int64(size)); errors.Is(err, cu.InvalidValue) {
			return cu.OutOfMemory // the size is the only argument, and a user's absurd size must not count as a fault
		}
		return err
	})
	if errors.Is(err, fault.OutOfSpace) {
		err = c.explainShortage(size)
	}
	return block{address: uint64(address), size: size}, err
}

func (c *card) allocatePinned(size int) (block, error) {
	var host []byte
	err := c.allocate(&c.pinned, func() (err error) {
		host, err = memHostAlloc(size)
		return err
	})
	if errors.Is(err, fault.OutOfSpace) {
		err = fault.OutOfSpace.Errorf("%s: %d bytes of host memory cannot be pinned", c.name, size)
	}
	return block{host: host, size: size}, err
}

// memHostAlloc allocates page-locked host memory, which gorgonia.org/cu can free but not allocate.
func memHostAlloc(size int) ([]byte, error) {
	memory := new(unsafe.Pointer)
	switch status := C.cuMemHostAlloc(memory, C.size_t(size), 0); status {
	case C.CUDA_SUCCESS:
		return unsafe.Slice((*byte)(*memory), size), nil
	case C.CUDA_ERROR_INVALID_VALUE, C.CUDA_ERROR_OPERATING_SYSTEM: // the size was refused, and the device is unharmed
		return nil, cu.OutOfMemory
	default:
		return nil, result(status)
	}
}

// allocate calls attempt. If memory is short, it frees the pool's idle blocks and tries once more.
func (c *card) allocate(p *pool, attempt func() error) error {
	err := c.call("allocating", attempt)
	if errors.Is(err, fault.OutOfSpace) && p.trim(0) {
		err = c.call("allocating", attempt)
	}
	return err
}

// explainShortage returns the error for a lack of device memory, with how much is free.
func (c *card) explainShortage(size int) error {
	var free, total int64
	err := c.call("allocating", func() (err error) {
		free, total, err = cu.MemInfo()
		return err
	})
	if err != nil {
		return err
	}
	return fault.OutOfSpace.Errorf("%s: %d bytes are needed, but only %d of the card's %d are free", c.name, size, free, total)
}

func (c *card) releaseDevice(b block) {
	c.cleanUp("freeing memory", func() error { return cu.MemFree(cu.DevicePtr(b.address)) })
}

func (c *card) releasePinned(b block) {
	c.cleanUp("freeing pinned memory", func() error { return cu.MemFreeHost(b.pointer()) })
}
