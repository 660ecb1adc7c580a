//go:build cuda

package gpu

// #include <cuda.h>
import "C"

import (
	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// The oldest driver and GPU that can run the PTX, as its .version and .target lines say.
const (
	oldestCUDA       = 12000
	oldestDriver     = 525
	oldestCapability = 7
)

// Wait is how a thread waits for the GPU. The driver's own default is to spin.
type Wait cu.ContextFlags

// The ways to wait.
const (
	Block = Wait(cu.SchedBlockingSync) // sleep until the GPU is done
	Yield = Wait(cu.SchedYield)        // poll, and let other threads run in between
)

// Open is OpenWaiting with Block.
func Open(ordinal int, limit int64) (device.Device, error) { return OpenWaiting(ordinal, limit, Block) }

// OpenWaiting returns the GPU with that ordinal, and loads the driver on first use. The limit caps the bytes
// that may be reserved on it, and 0 is no limit. wait is set on the GPU's primary context, so it applies to the
// whole process. An error gives the cause and the remedy, and leaves no context behind.
func OpenWaiting(ordinal int, limit int64, wait Wait) (device.Device, error) {
	if err := checkDriver(); err != nil {
		return nil, err
	}
	c := newCard(ordinal, limit)
	if err := c.findHardware(); err != nil {
		return nil, err
	}
	if err := c.retainContext(wait); err != nil {
		return nil, contextError(c.handle, err)
	}
	if err := c.inContext(c.kernels.load); err != nil {
		_ = c.Close() // the first error is the cause
		return nil, openError("loading the kernels", err)
	}
	return c, nil
}

func checkDriver() error {
	if err := loadDriver(); err != nil {
		return err
	}
	var version C.int
	if err := result(C.cuDriverGetVersion(&version)); err != nil {
		return openError("reading the driver's version", err)
	}
	if version < oldestCUDA {
		return fault.Invalid.Errorf("the NVIDIA driver is too old: it supports CUDA %d.%d. Install driver %d (CUDA %d.0) or later",
			version/1000, version%1000/10, oldestDriver, oldestCUDA/1000)
	}
	return nil
}

func (c *card) findHardware() error {
	count, err := cu.NumDevices()
	if err != nil {
		return openError("counting GPUs", err)
	}
	if c.ordinal < 0 || c.ordinal >= count {
		return fault.Invalid.Errorf("there is no device %s: the driver has %d, numbered from 0", c.name, count)
	}
	if c.handle, err = cu.GetDevice(c.ordinal); err != nil {
		return openError("finding the GPU", err)
	}
	capability, err := c.handle.Attribute(cu.ComputeCapabilityMajor)
	if err != nil {
		return openError("reading the GPU's attributes", err)
	}
	if capability < oldestCapability {
		return fault.Invalid.Errorf("%s is too old: it has compute capability %d. Choose a GPU with %d (V100) or above",
			c.name, capability, oldestCapability)
	}
	c.kernels.multiprocessors, err = c.handle.Attribute(cu.MultiprocessorCount)
	return openError("reading the GPU's attributes", err)
}

func (c *card) retainContext(wait Wait) (err error) {
	if err = c.handle.SetPrimaryCtxFlags(cu.ContextFlags(wait)); err == nil {
		c.context, err = c.handle.RetainPrimaryCtx()
	}
	return err
}

// Hardware is what the server's log says of a GPU.
type Hardware struct {
	Model     string
	Exclusive bool // its compute mode admits one process
}

// Describe returns the hardware of a device from Open.
func Describe(dev device.Device) (Hardware, error) {
	handle := dev.(*card).handle
	var model [256]C.char
	if err := result(C.cuDeviceGetName(&model[0], C.int(len(model)), C.CUdevice(handle))); err != nil {
		return Hardware{}, openError("reading the GPU's name", err)
	}
	mode, err := handle.Attribute(cu.ComputeMode)
	return Hardware{C.GoString(&model[0]), mode == C.CU_COMPUTEMODE_EXCLUSIVE_PROCESS}, openError("reading the GPU's attributes", err)
}
