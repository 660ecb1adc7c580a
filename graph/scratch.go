package graph

import (
	"context"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// scratchStep is the unit in which runs share Limits.TotalWorkingBytes. A run's first step is not
// counted, so small runs take no lock.
const scratchStep = 256 << 10

// quota is a run's share of the working memory that all runs have. It lasts until the reply has been sent.
type quota struct {
	metered bool // whether a request for more may be refused. It is false during a commit or an undo
	held    int
	lacked  int // the total that the last attempt asked for in vain
}

// growQuota makes the run's quota cover a total of working memory.
func (r *run) growQuota(total int) error {
	needed := (total - 1) / scratchStep * scratchStep
	if needed <= r.quota.held || !r.quota.metered {
		return nil
	}
	if !r.engine.scratch.TryAcquire(int64(needed - r.quota.held)) {
		r.quota.lacked = needed
		return fault.NotReady.Errorf("the run needs %d bytes of working memory or more, and other runs and unread replies leave too little of the limit of %d",
			total, r.engine.limits.TotalWorkingBytes)
	}
	r.quota.held = needed
	return nil
}

// freeScratch gives back the run's working memory, once the devices have finished with it. For a run that failed,
// that is the wait for its undo, which is made here because no lock is held by now. A fault stops the engine.
func (r *run) freeScratch() {
	_ = r.engine.stopOn(r.work.Wait())
	r.work.Reset()
	if r.quota.held > 0 {
		r.engine.scratch.Release(int64(r.quota.held))
		r.quota.held = 0
	}
}

// awaitScratch waits in line for twice what the run lacked, since it may not have seen all that it needs.
// It reports whether it got that before the deadline.
func (r *run) awaitScratch(deadline time.Time) bool {
	e := r.engine
	ctx, cancel := context.WithDeadline(r.ctx, deadline)
	defer cancel()
	defer context.AfterFunc(e.draining, cancel)()
	wanted := min(2*r.quota.lacked, e.limits.WorkingBytes, e.limits.TotalWorkingBytes)
	if e.scratch.Acquire(ctx, int64(max(wanted, r.quota.lacked))) != nil {
		return false
	}
	r.quota.held = max(wanted, r.quota.lacked)
	return true
}
