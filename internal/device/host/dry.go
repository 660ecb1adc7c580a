package host

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Dry returns a device for a dry run, which finds out how much memory definitions need. It has the given name and
// no limit, and reserves only address space: a page takes memory once it is written.
// It adds the size of each reservation to totals, under its name.
func Dry(name string, totals map[string]int64) device.Device { return &dry{New(0), name, totals} }

type dry struct {
	device.Device
	name   string
	totals map[string]int64
}

func (d *dry) Name() string { return d.name }

func (d *dry) Reserve(size int) (device.Span, error) {
	if d.totals[d.name] += int64(size); size == 0 {
		return device.Span{}, nil
	}
	data, err := mapAddresses(size)
	if err != nil {
		return device.Span{}, fault.OutOfSpace.Errorf("needs %s, which is more than this machine can address: %w", readable(int64(size)), err)
	}
	return device.HostSpan(data), nil
}

func (d *dry) Free(span device.Span) {
	if span.Size > 0 {
		_ = unmapPages(span.Host) // fails only for what is not a mapping
	}
}
