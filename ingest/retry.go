package ingest

import (
	"context"
	"time"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// backoff spaces out retries. The zero value is ready.
type backoff struct{ pause time.Duration }

// wait sleeps twice as long as the last time, up to a second. It reports false if ctx ended first.
func (b *backoff) wait(ctx context.Context) bool {
	b.pause = min(max(2*b.pause, 25*time.Millisecond), time.Second)
	return sleep(ctx, b.pause)
}

// outage is a run of failures of one kind of request. The zero value is ready.
type outage struct{ since time.Time }

// serious takes each outcome in turn, including nil. It reports whether that deserves a warning: an error that is
// not routine, or any error once they have gone on for longer than grace.
func (o *outage) serious(err error, grace time.Duration) bool {
	if err == nil {
		o.since = time.Time{}
		return false
	}
	if o.since.IsZero() {
		o.since = time.Now()
	}
	return !broker.IsRoutine(err) || time.Since(o.since) >= grace
}
