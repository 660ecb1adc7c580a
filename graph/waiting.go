package graph

import (
	"fmt"
)

// Seat is what a request's transport holds for it while it waits, such as a connection and a body.
// A transport bounds the seats, so that waiting requests leave room for those that would release them.
type Seat interface {
	// Take is called before the request first waits. An error says why it may not.
	Take() error
	// Leave follows a Take that succeeded, when the wait is over.
	Leave()
}

// beginWait counts a run that lacks something as waiting, until endWait. If it may not wait, it gets that lack as its error.
func (r *run) beginWait(lack error) (err error) {
	e := r.engine
	if e.waiters.Add(1) > int64(e.limits.Waiters) {
		err = fmt.Errorf("the limit of %d waiting requests is reached", e.limits.Waiters)
	} else if r.seat != nil {
		err = r.seat.Take()
	}
	if err == nil {
		return nil
	}
	e.waiters.Add(-1)
	return fmt.Errorf("%w; it cannot wait, because %w", lack, err)
}

func (r *run) endWait() {
	if r.engine.waiters.Add(-1); r.seat != nil {
		r.seat.Leave()
	}
}
