package state

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// CacheLine is the alignment of each member's memory.
const CacheLine = 64

// RoundUp returns the first multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// maxReservation is beyond any machine, and far from overflow.
const maxReservation = 1 << 56

// memory collects what the members need, so that each device is asked once, for the whole amount,
// and a refusal states that amount.
type memory struct {
	wanted    []want
	reserved  map[device.Device]device.Span
	diskBytes int
}

type want struct {
	owner device.Device
	size  int
	bind  func(device.Span)
}

func (m *memory) want(owner device.Device, count, width int, bind func(device.Span)) {
	size := maxReservation
	if count <= maxReservation/width {
		size = count * width
	}
	m.wanted = append(m.wanted, want{owner, size, bind})
}

// HostMemory asks for count zeroed values, which Reserve hands to bind. The set does not track changes to them.
func HostMemory[T any](s *Set, count int, bind func([]T)) {
	s.memory.want(s.host, count, elem.Size[T](), func(span device.Span) { bind(elem.View[T](span.Host)) })
}

// Reserve takes the memory of all members, or none, and returns its size.
func (s *Set) Reserve() (bytes int, err error) {
	m := &s.memory
	m.reserved = map[device.Device]device.Span{}
	totals, offsets := map[device.Device]int{}, make([]int, len(m.wanted))
	for i, w := range m.wanted {
		offsets[i] = RoundUp(totals[w.owner], CacheLine)
		totals[w.owner] = offsets[i] + w.size
	}
	for _, owner := range []device.Device{s.device, s.host} {
		if _, done := m.reserved[owner]; done || totals[owner] == 0 {
			continue
		}
		span, err := owner.Reserve(totals[owner])
		if err != nil {
			s.Free()
			return 0, err
		}
		if m.reserved[owner], bytes = span, bytes+totals[owner]; owner.Name() == device.Disk {
			m.diskBytes = span.Size
		}
	}
	for i, w := range m.wanted {
		w.bind(m.reserved[w.owner].Slice(offsets[i], offsets[i]+w.size))
	}
	return bytes, nil
}

// DiskBytes returns the part of what Reserve took that is on disk.
func (s *Set) DiskBytes() int { return s.memory.diskBytes }

// Free gives the memory back. No member may be used afterwards.
func (s *Set) Free() {
	for owner, span := range s.memory.reserved {
		owner.Free(span)
	}
	s.memory.reserved = nil
}
