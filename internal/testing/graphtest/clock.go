package graphtest

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// Clock is a graph.Clock that moves only when it is told to. The zero value is ready, and it is safe for concurrent use.
type Clock struct {
	mu     sync.Mutex
	now    time.Duration
	timers []*timer // in the order of their making
}

type timer struct {
	due time.Duration
	f   func()
}

// Now implements graph.Clock.
func (c *Clock) Now() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

// AfterFunc implements graph.Clock. Only Advance calls f, even if d is not positive.
func (c *Clock) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &timer{c.now + max(d, 0), f}
	c.timers = append(c.timers, t)
	return func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.remove(t)
	}
}

// Advance moves the time on. It stops at each timer that falls due, and returns when their functions have.
// Only one goroutine may call it at a time.
func (c *Clock) Advance(d time.Duration) {
	end := c.Now() + d
	for t := c.moveTowards(end); t != nil; t = c.moveTowards(end) {
		t.f()
	}
}

// moveTowards moves to the first timer that is due by end, and takes it out. If there is none, it moves to end.
func (c *Clock) moveTowards(end time.Duration) *timer {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.timers) > 0 {
		if first := slices.MinFunc(c.timers, func(a, b *timer) int { return cmp.Compare(a.due, b.due) }); first.due <= end {
			c.now = first.due
			c.remove(first)
			return first
		}
	}
	c.now = end
	return nil
}

func (c *Clock) remove(t *timer) bool {
	before := len(c.timers)
	c.timers = slices.DeleteFunc(c.timers, func(other *timer) bool { return other == t })
	return len(c.timers) < before
}
