package graphtest

import (
	"context"
	"time"
)

// patience is far beyond what any machine needs. Only a test that is going to fail waits this long.
const patience = time.Minute

// Pending is a request that is waiting.
type Pending struct {
	Cancel context.CancelFunc
	rig    *Rig
	done   chan struct{}
	reply  Reply
	err    error
}

// Start sends a request, whose path must have a timeout, and returns once it is waiting on a table.
func (r *Rig) Start(table, path, body string) *Pending {
	r.t.Helper()
	waiting := func() float64 { return r.Info("table/" + table).Numbers("waiting")[0] }
	before := waiting()
	p := r.Send(path, body)
	r.Until(func() bool { return waiting() > before })
	return p
}

// Send sends a request without waiting for its reply.
func (r *Rig) Send(path, body string) *Pending {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	p := &Pending{Cancel: cancel, rig: r, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.reply, p.err = r.Try(ctx, path, body)
	}()
	r.t.Cleanup(func() {
		cancel()
		<-p.done
	})
	return p
}

// Until returns once a condition holds.
func (r *Rig) Until(condition func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("the condition never held")
		}
	}
}

// Err waits for the request to end.
func (p *Pending) Err() error {
	<-p.done
	return p.err
}

// Expect waits for the request to succeed, and compares its reply as Match does.
func (p *Pending) Expect(want string) {
	p.rig.t.Helper()
	p.rig.Check(p.Err())
	p.rig.Match(p.reply, want)
}

// Ended reports whether the request has had its answer.
func (p *Pending) Ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Reply waits for the request to succeed, and returns its reply.
func (p *Pending) Reply() Reply {
	p.rig.t.Helper()
	p.rig.Check(p.Err())
	return p.reply
}
