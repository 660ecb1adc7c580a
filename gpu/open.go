//go:build cuda

package gpu

import (
	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// What the PTX needs, by its .version and .target.
const (
	oldestCUDA       = 12000
	oldestCapability = 7
)

// Open returns the GPU with that ordinal. The limit caps the bytes that may be reserved on it;
// with 0, only the card's memory does.
func Open(ordinal int, limit int64) (device.Device, error) {
	c := newCard(ordinal, limit)
	if err := c.retainContext(ordinal); err != nil {
		return nil, err
	}
	if err := c.loadKernels(); err != nil {
		_ = c.Close() // the first error is the cause
		return nil, err
	}
	return c, nil
}

func (c *card) retainContext(ordinal int) error {
	count, err := cu.NumDevices()
	if err != nil {
		return c.classify("counting GPUs", err)
	}
	if ordinal < 0 || ordinal >= count {
		return fault.Invalid.Errorf("there is no device %s: the driver has %d, numbered from 0", c.name, count)
	}
	if c.handle, err = cu.GetDevice(ordinal); err != nil {
		return c.classify("finding the GPU", err)
	}
	c.context, err = c.handle.RetainPrimaryCtx()
	return c.classify("making a context", err)
}

func (c *card) loadKernels() error {
	if err := c.checkHardware(); err != nil {
		return err
	}
	return c.call("loading the kernels", c.kernels.load)
}

func (c *card) checkHardware() error {
	var capability, version int
	err := c.call("reading the GPU's attributes", func() (err error) {
		if capability, err = c.handle.Attribute(cu.ComputeCapabilityMajor); err != nil {
			return err
		}
		version = cu.Version()
		c.kernels.multiprocessors, err = c.handle.Attribute(cu.MultiprocessorCount)
		return err
	})
	switch {
	case err != nil:
		return err
	case capability < oldestCapability:
		return fault.Invalid.Errorf("%s has compute capability %d, want %d or above", c.name, capability, oldestCapability)
	case version < oldestCUDA:
		return fault.Invalid.Errorf("the NVIDIA driver supports CUDA %d.%d, want 12.0 or later (driver 525)",
			version/1000, version%1000/10)
	}
	return nil
}
