//go:build cuda

package gpu

import (
	"cmp"
	"errors"
	"runtime"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/fault"
)

// call makes driver calls that start something. After a fault it refuses.
//
// A context is current for a thread, goroutines move between threads, and a thread may last have
// served another GPU. So every call pins its goroutine and sets the context.
func (c *card) call(doing string, calls func() error) error {
	if err := c.Err(); err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := cu.SetCurrentContext(c.context)
	if err == nil {
		err = calls()
	}
	return c.classify(doing, err)
}

// finish makes driver calls that wait or release. It tries even after a fault, and any failure is a fault.
func (c *card) finish(doing string, calls func() error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c.fail(doing, cmp.Or(cu.SetCurrentContext(c.context), calls()))
}

// classify takes every error but a lack of memory for a fault, because any driver call
// may be the one that reports the crash of an earlier kernel.
func (c *card) classify(doing string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, cu.OutOfMemory) {
		return fault.OutOfSpace.Errorf("%s: out of memory while %s", c.name, doing)
	}
	c.fail(doing, err)
	return c.Err()
}

// fail keeps err as the device's fault, unless it is nil or there is one already.
func (c *card) fail(doing string, err error) {
	if err != nil {
		failure := fault.Unavailable.Errorf("%s failed while %s: %s", c.name, doing, errorName(err))
		c.failure.CompareAndSwap(nil, &failure)
	}
}

func (c *card) Err() error {
	if failure := c.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
