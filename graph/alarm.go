package graph

import (
	"errors"
	"sync"
	"time"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
)

// Clock times leases and open groups.
type Clock interface {
	// Now returns the time since some moment in the past. It never goes back.
	Now() time.Duration
	// AfterFunc calls f once d has passed, unless it is stopped first. It does not call f before it returns.
	AfterFunc(d time.Duration, f func()) (stop func() bool)
}

type systemClock struct{ start time.Time }

func (c systemClock) Now() time.Duration                            { return time.Since(c.start) }
func (systemClock) AfterFunc(d time.Duration, f func()) func() bool { return time.AfterFunc(d, f).Stop }

// alarm ends a table's leases and open groups when their time is up, each time by a run of its own.
// It rings only while the table is in the catalog: before that, the journal would not know the table.
type alarm struct {
	engine *Engine
	table  *buffer.Table

	mu      sync.Mutex
	at      time.Duration
	isSet   bool
	started bool
	cancel  func() bool // nil unless a timer is running
}

// retryLapse is the pause after a run that the journal has refused.
const retryLapse = time.Second

// set makes the alarm ring at a time, or earlier. Ringing early costs only a run that changes nothing.
func (a *alarm) set(at time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.isSet || at < a.at {
		a.at, a.isSet = at, true
		a.wind()
	}
}

// run starts or stops the alarm. A nil alarm does nothing.
func (a *alarm) run(started bool) {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.started = started
	a.wind()
}

func (a *alarm) wind() {
	if a.cancel != nil {
		a.cancel()
	}
	if clock := a.engine.config.Clock; a.started && a.isSet {
		a.cancel = clock.AfterFunc(a.at-clock.Now(), a.ring)
	} else {
		a.cancel = nil
	}
}

func (a *alarm) ring() {
	a.mu.Lock()
	a.isSet = false
	a.mu.Unlock()
	e := a.engine
	err := e.commitOwn(a.table, func(tx *buffer.Tx) error { return tx.Lapse(a.table) })
	if err != nil && !errors.Is(err, fault.NotFound) && e.available() == nil {
		e.config.Logger.Warn("leases and groups whose time is up could not be ended; trying again", "table", a.table.Label(), "error", err)
		a.set(e.config.Clock.Now() + retryLapse)
	}
}

// StartClocks lets the leases and open groups of a replay run out. It follows Resume, once the journal takes records.
func (e *Engine) StartClocks() {
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	e.catalog.replaying = false
	for _, en := range e.catalog.all() {
		en.alarm.run(true)
	}
}
