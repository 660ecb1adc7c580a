//go:build cuda

package gpu

import (
	"unsafe"

	"gorgonia.org/cu"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// stream implements device.Stream. All of a card's streams put their work in its one queue. Each has its own
// scratch memory, and remembers how far in the queue it has to wait.
type stream struct {
	card     *card
	position uint64 // of its latest work in the queue

	scratch, pinned arena
	staging         block // pinned; uploads pass through it
	staged          int   // bytes of staging that queued copies may still read
	// The GPU executes in order, so each launch can overwrite these two without waiting for the one before.
	descriptors block // what the next launch needs besides its arguments; the kernels call it their table
	partials    block // intermediate results
	readBack    block // pinned; for a download that one call waits for and reads

	// Reused by each launch, to spare allocations.
	mover     mover
	axes      []axis
	arguments []uint64
	pointers  []unsafe.Pointer // to the arguments, which is how gorgonia.org/cu takes them
}

// queue makes a driver call that queues work, and notes the position that Wait must reach.
func (s *stream) queue(doing string, work func(cu.Stream) error) error {
	c := s.card
	err := c.call(doing, func() error { return work(c.queue.handle) })
	s.position = c.queue.queued.Add(1)
	return err
}

func (s *stream) zero(span device.Span) error {
	return s.queue("zeroing memory", func(handle cu.Stream) error {
		return cu.MemsetD8Async(cu.DevicePtr(span.Address), 0, int64(span.Size), handle)
	})
}

func (s *stream) Alloc(size int) (device.Span, error) {
	if size == 0 {
		return s.card.span(0, 0), nil
	}
	b, err := s.scratch.take(size)
	if err != nil {
		return device.Span{}, err
	}
	return s.card.span(b.address, size), nil
}

// check returns an error unless span is on this card and has size bytes. Kernels check no bounds:
// given a wrong span, one would corrupt other memory or crash the context.
func (s *stream) check(span device.Span, size int) error {
	if size > 0 && span.GPU != device.Device(s.card) {
		return fault.Internal.Errorf("%s was given another device's memory", s.card.name)
	}
	if size > span.Size {
		return fault.Internal.Errorf("%s was asked to use %d bytes of a span of %d", s.card.name, size, span.Size)
	}
	return nil
}

func (s *stream) Wait() error {
	s.card.await(s.position)
	s.staged = 0
	return s.card.Err()
}

func (s *stream) Close() {
	_ = s.Wait() // the device's Err keeps a failure
	s.scratch.reset()
	s.pinned.reset()
	s.staging, s.descriptors, s.partials, s.readBack = block{}, block{}, block{}, block{}
	if cap(s.mover.slots) > blockSize/4 { // do not keep the lists of one huge batch
		s.mover = mover{}
	}
	s.card.recycle(s)
}
