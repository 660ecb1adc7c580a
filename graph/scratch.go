package graph

import (
	"context"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// scratchStep is the unit in which runs share Limits.TotalWorkingBytes. A run's first is free, so small ones take no lock.
const scratchStep = 256 << 10

// share is a run's part of the working memory of all runs. It lasts until the reply has been sent.
type share struct {
	metered bool // whether more can be refused, which it cannot once the run is committed or being undone
	held    int
	lacked  int // what the last attempt was refused
}

// cover makes the run's share cover a total of working memory.
func (r *run) cover(total int) error {
	needed := (total - 1) / scratchStep * scratchStep
	if needed <= r.share.held || !r.share.metered {
		return nil
	}
	if !r.engine.scratch.TryAcquire(int64(needed - r.share.held)) {
		r.share.lacked = needed
		return fault.NotReady.Errorf("the run needs %d bytes of working memory or more, and other runs and unread replies leave too little of the limit of %d",
			total, r.engine.limits.TotalWorkingBytes)
	}
	r.share.held = needed
	return nil
}

// freeScratch ends the life of the run's working memory. The run holds no lock by now, so this is where
// one that failed waits for its undo. A fault then stops the engine.
func (r *run) freeScratch() {
	_ = r.engine.stopOn(r.work.Wait())
	r.work.Reset()
	if r.share.held > 0 {
		r.engine.scratch.Release(int64(r.share.held))
		r.share.held = 0
	}
}

// awaitScratch waits in line for twice what the run lacked, since it may not have seen all that it needs.
// It reports whether it got that before the deadline.
func (r *run) awaitScratch(deadline time.Time) bool {
	e := r.engine
	ctx, cancel := context.WithDeadline(r.ctx, deadline)
	defer cancel()
	defer context.AfterFunc(e.draining, cancel)()
	wanted := min(2*r.share.lacked, e.limits.WorkingBytes, e.limits.TotalWorkingBytes)
	if e.scratch.Acquire(ctx, int64(max(wanted, r.share.lacked))) != nil {
		return false
	}
	r.share.held = max(wanted, r.share.lacked)
	return true
}
