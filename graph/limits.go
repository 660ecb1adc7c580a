package graph

import (
	"errors"
	"math"
	"time"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// runTimed runs a request's steps within the limit on time, which long ops also check as they go.
//
// A route that needs little memory does little work, so it is not timed, and a stall of the machine cannot fail it.
// Nor is clear, which gives no tensors: its time depends on the table alone, so a refusal would be for good.
func (r *run) runTimed() error {
	p := r.program
	if p.of.kind == Graph || len(p.outputs) > 0 {
		r.work.Deadline = r.deadline
	}
	err := r.runSteps(p.steps)
	if err == nil && p.of.kind != Graph && r.quota.held > 0 {
		err = r.work.CheckTime()
	}
	r.work.Deadline = time.Time{} // a commit or an undo must finish
	if errors.Is(err, device.ErrDeadline) {
		return r.engine.tooSlow()
	}
	return err
}

func (e *Engine) tooSlow() error {
	return fault.TooLarge.Errorf("the run took longer than its limit of %v (--max-run-time)", e.limits.RunTime)
}

// replyBytes returns the limit on the tensors of the program's reply. That of assign has none: it is the variable
// twice, old and new, and a variable that fits a body must be assignable.
func (p *Program) replyBytes() int {
	if p.verb == "assign" {
		return math.MaxInt
	}
	return p.engine.limits.ReplyBytes
}
