//go:build cuda

package gpu

import (
	"cmp"
	"errors"
	"runtime"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/fault"
)

// inContext makes driver calls in the card's context. A context is current for a thread, but goroutines move between
// threads, and a thread may last have served another GPU. So it pins the goroutine and sets the context every time.
func (c *card) inContext(calls func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.SetCurrentContext(c.context); err != nil {
		return err
	}
	return calls()
}

// call makes driver calls that allocate or queue something. After a fault it makes none.
//
// Every error but a lack of memory counts as a fault, because any driver call may be the one that reports
// the crash of an earlier kernel.
func (c *card) call(doing string, calls func() error) error {
	if err := c.Err(); err != nil {
		return err
	}
	switch err := c.inContext(calls); {
	case err == nil:
		return nil
	case errors.Is(err, cu.OutOfMemory):
		return fault.OutOfSpace.Errorf("%s: out of memory while %s", c.name, doing)
	default:
		c.fail(doing, err)
		return c.Err()
	}
}

// cleanUp makes driver calls that wait or release. It tries them even after a fault, and any failure is a fault.
func (c *card) cleanUp(doing string, calls func() error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c.fail(doing, cmp.Or(cu.SetCurrentContext(c.context), calls()))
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
