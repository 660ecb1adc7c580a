// Package copies lends memory for whole copies of one large value, which is written once and then only read.
//
// Copies come in and go out over connections, which may stall. So the pool takes a copy away from its holders
// when a writer needs the memory: a writer never waits for a reader, and there are never more than [Most] copies.
package copies

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

const (
	// Reserved copies last as long as the pool: one for the value, and one for the next.
	Reserved = 2
	// Most is how many there may be. The others are taken if the device has room, for slow readers and further writers.
	Most = 4

	stallTime = 10 * time.Second // after which a hold that has not been used counts as stalled
	spareTime = 30 * time.Second // after which an unused copy beyond those reserved is freed
)

var (
	errClosed = fault.NotFound.Errorf("it has been deleted")
	errBusy   = fault.NotReady.Errorf("other publishers, or a checkpoint, hold all the memory for its next version")
)

// Pool is safe for concurrent use.
type Pool struct {
	host device.Device
	size int

	mu      sync.Mutex
	copies  []*memory
	growing int    // reservations in progress
	taken   uint64 // counts the calls of Take
	trimmer *time.Timer
	closed  bool
}

// memory is the room for one copy.
type memory struct {
	device.Span
	holds  map[*Hold]bool
	number uint64    // higher for a newer copy
	freed  time.Time // when its last hold ended
}

// New reserves a pool for copies of a size, in host memory.
func New(host device.Device, size int) (*Pool, error) {
	p := &Pool{host: host, size: size}
	for range Reserved {
		span, err := host.Reserve(size)
		if err != nil {
			p.Close()
			return nil, err
		}
		p.copies = append(p.copies, &memory{Span: span, holds: map[*Hold]bool{}})
	}
	return p, nil
}

// Take returns a [Steady] hold on a copy that nobody else holds, with any contents.
// It fails with fault.NotReady if every copy is kept, or in steady use. See [Hold.Share] for interrupt.
func (p *Pool) Take(interrupt func()) (*Hold, error) {
	for mayGrow := true; ; mayGrow = false {
		if h := p.takeUnheld(interrupt); h != nil {
			return h, nil
		}
		if mayGrow && p.grow() {
			continue
		}
		losers, err := p.chooseLosers()
		if err != nil {
			return nil, err
		}
		for _, h := range losers {
			h.revoke()
		}
	}
}

func (p *Pool) takeUnheld(interrupt func()) *Hold {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, m := range p.copies {
		if len(m.holds) == 0 {
			p.taken++
			m.number = p.taken
			return p.hold(m, Steady, interrupt)
		}
	}
	return nil
}

// grow reports whether it has added a copy. It holds no lock while the device touches the pages.
func (p *Pool) grow() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(p.copies)+p.growing >= Most {
		return false
	}
	p.growing++
	p.mu.Unlock()
	span, err := p.host.Reserve(p.size)
	p.mu.Lock()
	if p.growing--; err != nil {
		return false
	}
	if p.closed {
		p.host.Free(span)
		return false
	}
	p.copies = append(p.copies, &memory{Span: span, holds: map[*Hold]bool{}, freed: time.Now()})
	if p.trimmer == nil {
		p.trimmer = time.AfterFunc(spareTime, p.trim)
	}
	return true
}

// chooseLosers returns the holds on the copy that is to make way: one whose holders have all stalled, or else the newest
// that has only readers. The older ones stay, so slow readers finish in turn however often a new copy is written.
func (p *Pool) chooseLosers() ([]*Hold, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errClosed
	}
	var newest *memory
	for _, m := range p.copies {
		switch claim := m.strongestClaim(); {
		case claim == lapsed:
			return slices.Collect(maps.Keys(m.holds)), nil
		case claim == Reading && (newest == nil || m.number > newest.number):
			newest = m
		}
	}
	if newest == nil {
		return nil, errBusy
	}
	return slices.Collect(maps.Keys(newest.holds)), nil
}

func (m *memory) strongestClaim() (strongest Claim) {
	for h := range m.holds {
		if h.claim == Keeping || time.Since(h.used) < stallTime {
			strongest = max(strongest, h.claim)
		}
	}
	return strongest
}

// trim frees the copies beyond those reserved that have lain unused.
func (p *Pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	extra := len(p.copies) - Reserved
	p.copies = slices.DeleteFunc(p.copies, func(m *memory) bool {
		if extra <= 0 || len(m.holds) > 0 || time.Since(m.freed) < spareTime {
			return false
		}
		extra--
		p.host.Free(m.Span)
		return true
	})
	if p.trimmer = nil; extra > 0 {
		p.trimmer = time.AfterFunc(spareTime, p.trim)
	}
}

// Close revokes every hold, and frees the memory.
func (p *Pool) Close() {
	p.mu.Lock()
	copies, holds := p.copies, []*Hold(nil)
	for _, m := range copies {
		holds = slices.AppendSeq(holds, maps.Keys(m.holds))
	}
	if p.copies, p.closed = nil, true; p.trimmer != nil {
		p.trimmer.Stop()
	}
	p.mu.Unlock()
	for _, h := range holds {
		h.revoke()
	}
	for _, m := range copies {
		p.host.Free(m.Span)
	}
}
