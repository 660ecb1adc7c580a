// Package host has the devices of host memory and of files that are mapped into it.
// Their streams finish each piece of work within the call that queues it.
package host

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/dustin/go-humanize"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

const (
	cacheLine = 64
	hugePage  = 2 << 20
)

type host struct {
	limit int64

	mu       sync.Mutex
	reserved int64
	mappings map[*byte][]byte // from a span's first byte to the whole mapping around it
}

// New returns a device whose reservations may total limit bytes. A limit of 0 is none.
func New(limit int64) device.Device {
	return &host{limit: limit, mappings: map[*byte][]byte{}}
}

func (h *host) Name() string { return "cpu" }

func (h *host) Err() error { return nil }

func (h *host) Open() (device.Stream, error) {
	s := streams.Get().(*stream)
	s.open = true
	return s, nil
}

func (h *host) Reserve(size int) (device.Span, error) {
	if size == 0 {
		return device.Span{}, nil
	}
	if err := h.charge(int64(size)); err != nil {
		return device.Span{}, err
	}
	// Touch every page, so that a lack of memory shows now. For gigabytes that takes seconds, so the lock is not held.
	mapping, data, err := mapAligned(size)
	for i, page := 0, os.Getpagesize(); i < len(data); i += page {
		data[i] = 0
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.reserved -= int64(size)
		return device.Span{}, err
	}
	h.mappings[&data[0]] = mapping
	return device.HostSpan(data), nil
}

// charge counts size against the limit.
func (h *host) charge(size int64) error {
	if size < 0 {
		panic("host: reservation of a negative size")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.limit > 0 && size > h.limit-h.reserved {
		return fault.OutOfSpace.Errorf("needs %s of host memory, but the limit is %s, and %s of that is in use",
			readable(size), readable(h.limit), readable(h.reserved))
	}
	h.reserved += size
	return nil
}

func (h *host) Free(span device.Span) {
	if span.Size == 0 {
		return
	}
	h.mu.Lock()
	mapping, ok := h.mappings[&span.Host[0]]
	delete(h.mappings, &span.Host[0])
	h.mu.Unlock()
	if !ok {
		panic("host: freed a span that is not reserved")
	}
	unmap(mapping)
	h.refund(int64(span.Size)) // the limit has room again only once the system has the pages back
}

// refund undoes a charge.
func (h *host) refund(size int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reserved -= size
}

// Close has nothing to release, but reports spans that were never freed.
func (h *host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.mappings) > 0 {
		return fmt.Errorf("host device closed with %d spans, %s, still reserved", len(h.mappings), readable(h.reserved))
	}
	return nil
}

// mapAligned maps size zeroed bytes as data, on huge pages if they fill one. The mapping is for unmap.
func mapAligned(size int) (mapping, data []byte, err error) {
	slack := 0
	if size >= hugePage {
		slack = hugePage // room to align the start. It is never touched, so it costs only address space
	}
	if mapping, err = mapPages(size + slack); err != nil {
		return nil, nil, fault.OutOfSpace.Errorf("the system refused %s of host memory: %w", readable(int64(size)), err)
	}
	if slack == 0 {
		return mapping, mapping, nil
	}
	data = aligned(mapping, hugePage)[:size:size]
	adviseHugePages(data)
	return mapping, data, nil
}

func unmap(mapping []byte) {
	if err := unmapPages(mapping); err != nil {
		panic(fmt.Sprintf("host: unmapping our own mapping: %v", err))
	}
}

// aligned drops the bytes of data before the first multiple of alignment, a power of two.
func aligned(data []byte, alignment uintptr) []byte {
	return data[-uintptr(start(data))&(alignment-1):]
}

func start(data []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(data)) }

func readable(size int64) string {
	return fmt.Sprintf("%d bytes (%s)", size, humanize.IBytes(uint64(size)))
}
