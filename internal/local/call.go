package local

import (
	"context"
	"errors"
	"io"
	"math"
	"strings"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// call is a request for a data route.
type call struct {
	request
	target string
	began  time.Time

	// Once it has started:
	epoch       string
	result      *graph.Result
	releaseBody func()
}

// startCall runs a call up to its commit, or refuses it. It returns an error only if the session cannot go on.
func (c *session) startCall(r call) error {
	var gpuSlot uint8
	var places string
	if r.flags&onGPU != 0 {
		gpuSlot, r.bodySlot = r.bodySlot, 0
		r.target, places, _ = strings.Cut(r.target, "\n")
	}
	body, releaseBody, err := c.service.Buffer(r.size)
	if err != nil && len(c.started) > 0 { // their bodies may be what takes the room
		if err := c.answerStarted(); err != nil {
			return err
		}
		body, releaseBody, err = c.service.Buffer(r.size)
	}
	if err != nil {
		return c.refuseUnread(r, err)
	}
	defer func() {
		if r.result == nil {
			releaseBody()
		}
	}()
	switch from := c.slots[r.bodySlot]; {
	case r.bodySlot == 0:
		if err := c.readFull(body); err != nil {
			return err
		}
	case from == nil || len(from.Host) < len(body):
		return c.refuseCall(r, fault.Invalid.Errorf("slot %d is not mapped, or cannot hold a body of %d bytes", r.bodySlot, r.size))
	default:
		copy(body, from.Host)
	}
	program, request, err := c.service.Prepare(r.target, body)
	if err == nil && r.flags&onGPU != 0 {
		request.Shared, err = c.gpuInputs(gpuSlot, places)
	}
	if err != nil {
		return c.refuseCall(r, err)
	}
	if into := c.slots[r.slot]; into != nil {
		request.Into = into.Span
	}
	timeout := request.Timeout
	request.Timeout = 0
	r.result, err = program.Start(context.Background(), request)
	notReady := errors.Is(err, fault.NotReady)
	if notReady && timeout > 0 || len(c.started) > 0 && (notReady || errors.Is(err, fault.OutOfSpace)) {
		// The earlier calls' replies must not wait with this one, and they may hold the memory that it lacks.
		if err := c.answerStarted(); err != nil {
			return err
		}
		request.Timeout = timeout
		r.result, err = c.startWhenReady(program, request)
	}
	if err != nil {
		return c.refuseCall(r, err)
	}
	r.epoch, r.releaseBody = program.Epoch(), releaseBody
	return c.answerSoon(r)
}

// startWhenReady watches the connection while a request waits. That takes a goroutine, so a first attempt goes without.
func (c *session) startWhenReady(program *graph.Program, request graph.Request) (*graph.Result, error) {
	ctx, stop := c.conn.untilHangUp()
	defer stop()
	return program.Start(inspect.WithClient(ctx, c.peer), request)
}

func (c *session) refuseCall(r call, cause error) error {
	defer c.server.config.Observe(r.target, r.began, cause)
	err := c.refuse(r.request, cause)
	if r.flags&chained != 0 {
		return errors.Join(cause, err)
	}
	return err
}

// refuseUnread skips a body that is on its way, since a client that is still sending would miss the refusal.
func (c *session) refuseUnread(r call, cause error) error {
	if r.bodySlot == 0 {
		c.beginTransfer()
		defer c.endTransfer()
		if _, err := io.CopyN(io.Discard, c.in, int64(min(r.size, math.MaxInt64))); err != nil {
			return err
		}
	}
	return c.refuseCall(r, cause)
}
