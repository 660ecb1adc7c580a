package session

import (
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
	target string // the route and its query
	began  time.Time

	// Where any further inputs lie. See flagSharedInputs.
	inputBuffer uint8
	places      string

	// These are set once it has committed.
	result      *graph.Result
	releaseBody func()
}

// serveCall reads a call's body and runs it up to its commit, or refuses it.
func (s *Session) serveCall(c call) error {
	if c.flags&flagSharedInputs != 0 {
		c.inputBuffer, c.bodyBuffer = c.bodyBuffer, 0
		c.target, c.places, _ = strings.Cut(c.target, "\n")
	}
	body, releaseBody, err := s.service.Buffer(c.size)
	if err != nil && len(s.pending) > 0 { // the pending calls' bodies may be what takes the room
		if err := s.flush(); err != nil {
			return err
		}
		body, releaseBody, err = s.service.Buffer(c.size)
	}
	if err != nil {
		return s.refuseUnread(c, err)
	}
	c.releaseBody = releaseBody
	switch refusal, err := s.commit(&c, body); {
	case err != nil:
		return err
	case refusal != nil:
		return s.refuseCall(c, refusal)
	}
	return s.answerSoon(c)
}

// commit fills the body and runs the call. A call that has committed keeps its body until it is answered, since queued work may
// read it. Any other gives it back at once, so that a client which hears the refusal finds the room.
func (s *Session) commit(c *call, body []byte) (refusal, fatal error) {
	defer func() {
		if c.result == nil {
			c.releaseBody()
		}
	}()
	switch from := s.buffers.Span(c.bodyBuffer); {
	case c.bodyBuffer == 0:
		if err := s.readFull(body); err != nil {
			return nil, err
		}
	case from.Size == 0 || len(from.Host) < len(body):
		return fault.Invalid.Errorf("slot %d is not mapped, or cannot hold a body of %d bytes", c.bodyBuffer, c.size), nil
	default:
		copy(body, from.Host)
	}
	program, request, err := s.service.Prepare(c.target, body)
	if err == nil && c.flags&flagSharedInputs != 0 {
		request.Shared, err = s.buffers.Inputs(c.inputBuffer, c.places)
	}
	if err != nil {
		return err, nil
	}
	// The first attempt never waits, which spares most calls the goroutine that watches for a hang-up.
	timeout := request.Timeout
	request.Timeout, request.Into, request.IDsOnHost = 0, s.buffers.Span(c.buffer), c.flags&flagCopyIDs != 0
	c.result, err = program.Start(s.named, request)
	notReady := errors.Is(err, fault.NotReady)
	if notReady && timeout > 0 || len(s.pending) > 0 && (notReady || errors.Is(err, fault.OutOfSpace)) {
		// Answer the pending calls first. Their replies must not wait with this one, and they may hold the memory that it lacks.
		if err := s.flush(); err != nil {
			return nil, err
		}
		request.Timeout = timeout
		c.result, err = s.startWhenReady(program, request)
	}
	return err, nil
}

// startWhenReady lets a call wait, and withdraws it if the client hangs up, so that it takes no rows that nobody would get.
func (s *Session) startWhenReady(program *graph.Program, request graph.Request) (*graph.Result, error) {
	ctx, stop := s.conn.WatchHangUp()
	defer stop()
	return program.Start(inspect.WithClient(ctx, s.client), request)
}

func (s *Session) refuseCall(c call, cause error) error {
	defer s.config.Observe(c.target, c.began, cause)
	cause = s.service.Explain(c.target, cause)
	if c.flags&flagChained != 0 {
		return s.refuseAndEnd(c.request, cause)
	}
	return s.refuse(c.request, cause)
}

// refuseUnread answers at once, so that the client can stop sending, and then discards the body in case it does not.
func (s *Session) refuseUnread(c call, cause error) error {
	if err := s.refuseCall(c, cause); err != nil || c.bodyBuffer != 0 {
		return err
	}
	s.limitReads(s.config.TransferTimeout)
	defer s.unlimitReads()
	_, err := io.CopyN(io.Discard, s.in, int64(min(c.size, math.MaxInt64)))
	return err
}
