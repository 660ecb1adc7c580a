package graph

import (
	"runtime"
	"time"
)

// throttle keeps a long transfer, such as a checkpoint, from taking the cores that requests need. It limits the rate
// only while requests are coming. Yielding is not enough, because the client and the kernel work on a transfer too.
type throttle struct {
	engine    *Engine
	busyUntil time.Time
	due       time.Time // when the bytes so far are paid for
}

const (
	// bytesPerCore is the rate a second, for each core but one.
	bytesPerCore = 256 << 20
	// busyFor is how long after a request another is expected.
	busyFor = 100 * time.Millisecond
)

func (e *Engine) newThrottle() *throttle {
	e.requested.Store(false)
	return &throttle{engine: e}
}

// noteRequest writes only once for each look by a throttle, so it costs a request no shared cache line.
func (e *Engine) noteRequest() {
	if !e.requested.Load() {
		e.requested.Store(true)
	}
}

// after follows the transfer of some bytes. The caller must hold no lock.
func (t *throttle) after(bytes int) {
	now := time.Now()
	if t.engine.requested.Swap(false) {
		t.busyUntil = now.Add(busyFor)
	}
	if now.After(t.busyUntil) {
		return
	}
	if earliest := now.Add(-time.Millisecond); t.due.Before(earliest) { // a sleep may be that much too long
		t.due = earliest
	}
	t.due = t.due.Add(time.Duration(bytes) * time.Second / time.Duration(bytesPerCore*max(1, runtime.GOMAXPROCS(0)-1)))
	time.Sleep(t.due.Sub(now))
}
