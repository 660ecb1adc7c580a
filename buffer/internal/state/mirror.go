package state

import (
	"fmt"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Mirror keeps an int32 for each slot on the set's GPU, so that kernels can read what the host keeps. It is not stored.
// A transaction's changes reach it in [Land], by the launch that writes the columns, and are undone as theirs are.
type Mirror struct {
	domain  *Domain
	changed func() []int32 // the slots that the transaction has changed, which may repeat
	read    func(slots, into []int32)

	memory device.Span
	queued []uint64 // a bit for each slot, all 0 between calls of queue
}

// NewMirror declares a mirror of what read gives, which may change only at slots where the array does.
// It returns nil if the set is not on a GPU.
func NewMirror[T any](a *Array[T], read func(slots, into []int32)) *Mirror {
	d, s := a.domain, a.domain.set
	if !device.IsGPU(s.device) {
		return nil
	}
	m := &Mirror{domain: d, changed: func() []int32 { return a.slots }, read: read}
	s.memory.want(s.device, d.slots, 4, func(span device.Span) { m.memory = span })
	HostMemory(s, (d.slots+63)/64, func(words []uint64) { m.queued = words })
	s.mirrors = append(s.mirrors, m)
	return m
}

// Span returns the mirror's memory, for reading. It fails for a nil mirror, and for one that the transaction has outdated.
func (m *Mirror) Span() (_ device.Span, ok bool) {
	if m == nil || len(m.changed()) > 0 {
		return device.Span{}, false
	}
	return m.memory, true
}

// queue adds the transaction's changes to the set's writes. One launch must not write a slot twice.
func (m *Mirror) queue(work *device.Work) error {
	changed := m.changed()
	if len(changed) == 0 {
		return nil
	}
	slots, err := device.Scratch[int32](work, len(changed))
	if err != nil {
		return err
	}
	slots = slots[:0]
	for _, slot := range changed {
		if word, bit := &m.queued[slot/64], uint64(1)<<(slot%64); *word&bit == 0 {
			*word, slots = *word|bit, append(slots, slot)
		}
	}
	for _, slot := range slots {
		m.queued[slot/64] = 0
	}
	values, err := m.values(work, slots)
	if err != nil {
		return err
	}
	return m.domain.set.writes.queue(work, m.with(slots, values))
}

// values returns what some slots should hold, in host memory.
func (m *Mirror) values(work *device.Work, slots []int32) (device.Span, error) {
	values, err := device.Scratch[int32](work, len(slots))
	if err == nil {
		m.read(slots, values)
	}
	return device.HostSpan(elem.Bytes(values)), err
}

func (m *Mirror) with(slots []int32, batch device.Span) device.Column {
	return device.Column{Ring: m.memory, Stride: 4, Width: 4, Slots: slots, Batch: batch}
}

// inParts calls do with the slots that are in use, some at a time, and with what they should hold.
func (m *Mirror) inParts(do func(work *device.Work, slots []int32, values device.Span) error) error {
	work := &device.Work{Host: m.domain.set.host, Limit: math.MaxInt}
	first, count := m.domain.used()
	part := make([]int32, min(count, partBytes/4))
	for done := 0; done < count; done += len(part) {
		slots := part[:min(len(part), count-done)]
		m.domain.Range((first+done)%m.domain.slots, slots)
		values, err := m.values(work, slots)
		if err == nil {
			err = do(work, slots, values)
		}
		if err == nil {
			err = work.Wait()
		}
		if work.Reset(); err != nil {
			return err
		}
	}
	return nil
}

// fill writes every slot that is in use, after changes that were not tracked.
func (m *Mirror) fill() error {
	return m.inParts(func(work *device.Work, slots []int32, values device.Span) error {
		return work.Scatter([]device.Column{m.with(slots, values)})
	})
}

func (m *Mirror) check() error {
	if m.domain.set.device.Err() != nil {
		return nil //nolint:nilerr // after a fault, a GPU promises nothing about its memory
	}
	return m.inParts(func(work *device.Work, slots []int32, values device.Span) error {
		batch, err := work.Alloc(m.memory.GPU, values.Size)
		if err == nil {
			err = work.Gather([]device.Column{m.with(slots, batch)})
		}
		if err != nil {
			return err
		}
		got, err := device.Read[int32](work, batch)
		if want := elem.View[int32](values.Host); err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("a mirror has %.200s from slot %d on, want %.200s", fmt.Sprint(got), slots[0], fmt.Sprint(want))
		}
		return err
	})
}
