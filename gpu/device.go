//go:build cuda

// Package gpu keeps rings in the memory of an NVIDIA GPU, through the CUDA driver API.
//
// It is built only with the tag cuda.
package gpu

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// card is one GPU, used through its primary context.
type card struct {
	name    string
	ordinal int
	handle  cu.Device
	context cu.CUContext
	limit   int64
	kernels kernels
	queue   queue
	scratch pool      // device memory
	pinned  pool      // host memory
	streams sync.Pool // closed streams, for reuse. They hold no memory of the driver's
	failure atomic.Pointer[error]

	mu       sync.Mutex
	reserved int64
	busy     int // streams that are open
	closed   bool
}

func newCard(ordinal int, limit int64) *card {
	c := &card{name: fmt.Sprintf("cuda:%d", ordinal), ordinal: ordinal, limit: limit}
	c.scratch = pool{allocate: c.allocateDevice, release: c.releaseDevice}
	c.pinned = pool{allocate: c.allocatePinned, release: c.releasePinned}
	c.streams.New = func() any { return &stream{card: c, scratch: arena{pool: &c.scratch}, pinned: arena{pool: &c.pinned}} }
	c.queue.waited.L = &c.queue.mu
	return c
}

func (c *card) Name() string { return c.name }

func (c *card) Reserve(size int) (device.Span, error) {
	if size == 0 {
		return c.span(0, 0), nil
	}
	if err := c.charge(int64(size)); err != nil {
		return device.Span{}, err
	}
	b, err := c.allocateDevice(size)
	if err != nil {
		c.refund(int64(size))
		return device.Span{}, err
	}
	span := c.span(b.address, size)
	if err := c.initialise(span, nil); err != nil {
		c.Free(span)
		return device.Span{}, err
	}
	return span, nil
}

func (c *card) Free(span device.Span) {
	if span.Size > 0 {
		c.await(c.queue.queued.Load())
		c.releaseDevice(block{address: span.Address})
		c.refund(int64(span.Size))
	}
}

func (c *card) span(address uint64, size int) device.Span {
	return device.Span{GPU: c, Address: address, Size: size}
}

func (c *card) charge(size int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.limit > 0 && size > c.limit-c.reserved {
		return fault.OutOfSpace.Errorf("%s: %d bytes are needed, but only %d are left of the memory limit of %d",
			c.name, size, c.limit-c.reserved, c.limit)
	}
	c.reserved += size
	return nil
}

func (c *card) refund(size int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reserved -= size
}

// initialise zeroes new memory, and writes pattern at both ends. It waits, so that a fault is reported by the call
// that made the memory.
func (c *card) initialise(span device.Span, pattern []byte) error {
	s, err := c.openStream()
	if err != nil {
		return err
	}
	defer s.Close()
	if err := s.zero(span); err != nil {
		return err
	}
	return cmp.Or(s.copyIn(span.Address, pattern), s.copyIn(span.Address+uint64(span.Size-len(pattern)), pattern), s.Wait())
}

func (c *card) Open() (device.Stream, error) {
	s, err := c.openStream()
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (c *card) openStream() (*stream, error) {
	if err := c.Err(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, fault.Unavailable.Errorf("%s is closed", c.name)
	}
	if c.queue.handle == (cu.Stream{}) {
		if err := c.call("making a stream", c.queue.open); err != nil {
			return nil, err
		}
	}
	c.busy++
	return c.streams.Get().(*stream), nil
}

func (c *card) recycle(s *stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.busy--
	c.streams.Put(s)
}

// Close refuses while memory or a stream is in use, since releasing the context would take it away.
// It does not report a fault from before the call.
func (c *card) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	if c.busy > 0 || c.reserved > 0 {
		return fault.Internal.Errorf("%s: closed with %d streams open and %d bytes reserved", c.name, c.busy, c.reserved)
	}
	c.closed = true
	earlier := c.Err()
	if c.queue.handle != (cu.Stream{}) {
		c.cleanUp("destroying the stream", c.queue.handle.Destroy)
	}
	c.scratch.trim(0)
	c.pinned.trim(0)
	if c.kernels.module != (cu.Module{}) {
		c.cleanUp("unloading the kernels", c.kernels.module.Unload)
	}
	c.fail("releasing the context", c.handle.ReleasePrimaryCtx())
	if earlier != nil {
		return nil
	}
	return c.Err()
}
