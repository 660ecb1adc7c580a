package copies

import (
	"cmp"
	"sync"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// Claim says when a hold may be revoked.
type Claim uint8

// The claims, weakest first.
const (
	lapsed  Claim = iota // that of a hold which has stalled
	Reading              // whenever a writer lacks memory
	Steady               // only once it has stalled
	Keeping              // only by Close
)

var errRevoked = fault.NotReady.Errorf("the transfer was too slow, and a later version has taken its memory")

// Hold keeps a copy from being reused, until Release or until the pool revokes it.
type Hold struct {
	pool      *Pool
	memory    *memory
	claim     Claim
	interrupt func()

	ending sync.Once
	using  sync.Mutex // held during Use

	// The pool's lock guards these.
	used  time.Time
	ended bool
}

// hold needs the pool's lock.
func (p *Pool) hold(m *memory, claim Claim, interrupt func()) *Hold {
	h := &Hold{pool: p, memory: m, claim: claim, interrupt: interrupt, used: time.Now()}
	m.holds[h] = true
	return h
}

// Share returns another hold on the same copy, which must no longer be written.
// If that hold is revoked, the pool calls interrupt, which must make a Use in progress return. It may be nil.
func (h *Hold) Share(claim Claim, interrupt func()) (*Hold, error) {
	h.pool.mu.Lock()
	defer h.pool.mu.Unlock()
	if err := h.err(); err != nil {
		return nil, err
	}
	return h.pool.hold(h.memory, claim, interrupt), nil
}

// err needs the pool's lock.
func (h *Hold) err() error {
	switch {
	case h.pool.closed:
		return errClosed
	case h.ended:
		return errRevoked
	}
	return nil
}

// Use calls do with the copy, unless the hold has ended. Each call counts as progress, so do should move only a part.
// If the hold is revoked meanwhile, that is the error, though the memory stays as it is until do has returned.
func (h *Hold) Use(do func(data []byte) error) error {
	h.using.Lock()
	defer h.using.Unlock()
	if err := h.touch(); err != nil {
		return err
	}
	err := do(h.memory.Host)
	return cmp.Or(h.touch(), err)
}

func (h *Hold) touch() error {
	h.pool.mu.Lock()
	defer h.pool.mu.Unlock()
	h.used = time.Now()
	return h.err()
}

// Release ends the hold, which may be nil or have ended. Once it has returned, interrupt is not called.
func (h *Hold) Release() {
	if h != nil {
		h.end(nil)
	}
}

func (h *Hold) revoke() { h.end(h.interrupt) }

func (h *Hold) end(interrupt func()) {
	p := h.pool
	h.ending.Do(func() {
		p.mu.Lock()
		h.ended = true
		if p.mu.Unlock(); interrupt != nil {
			interrupt()
		}
		h.using.Lock()
		defer h.using.Unlock()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(h.memory.holds, h)
		h.memory.freed = time.Now()
	})
}
