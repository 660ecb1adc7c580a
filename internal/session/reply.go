package session

import "github.com/replayring/replayring/graph"

// maxPending bounds the calls that hold their memory while their replies are deferred. It covers the deepest prefetch.
const maxPending = 65

// answerSoon answers a committed call, or defers the reply if its work is still queued on a device.
// The requests that have already arrived then queue their work behind it, and one wait for the device serves them all.
func (s *Session) answerSoon(c call) error {
	if s.pending = append(s.pending, c); c.result.UsesGPU() && len(s.pending) < maxPending {
		return nil
	}
	return s.flush()
}

// flush answers the pending calls, in order. It must be called before the session blocks, or sends any other reply.
func (s *Session) flush() error {
	pending := s.pending
	s.pending = pending[:0] // first, since a refusal of one of them flushes again
	defer release(pending)
	for _, c := range pending {
		if err := s.answer(c); err != nil {
			return err
		}
	}
	return nil
}

// release waits for the calls' work, and frees their memory.
func release(calls []call) {
	for _, c := range calls {
		c.result.Release()
		c.releaseBody()
	}
	clear(calls)
}

// answer waits for a call's work and sends its reply.
func (s *Session) answer(c call) error {
	if cause := c.result.Wait(); cause != nil {
		return s.refuseCall(c, cause)
	}
	defer s.config.Observe(c.target, c.began, nil)
	copiedIDs := c.flags&flagCopyIDs != 0 && s.buffers.CopyIDs(c.buffer, c.result)
	text, err := s.layout.update(c.result, copiedIDs)
	if err != nil {
		return err
	}
	done := reply{kind: callFrame, status: statusOK, text: text, size: c.result.Size}
	if c.result.Placed {
		done.buffer = c.buffer
		return s.send(done, nil)
	}
	return s.send(done, c.result)
}

func (s *Session) refuse(r request, cause error) error {
	if err := s.flush(); err != nil {
		return err
	}
	status, problem := s.config.Refuse(cause)
	return s.send(reply{kind: r.kind, buffer: r.buffer, status: status, text: problem}, nil)
}

// padding fills the gaps between results, each of which starts at a multiple of 64 bytes.
var padding [64]byte

// send writes a reply, and then the tensors of inline unless that is nil. They are not copied on the way.
func (s *Session) send(r reply, inline *graph.Result) error {
	s.header = r.append(s.header[:0])
	s.parts = append(s.parts[:0], s.header)
	if inline != nil {
		end := 0
		for i, t := range inline.Outputs {
			s.parts = append(s.parts, padding[:inline.Offsets[i]-end], t.Data)
			end = inline.Offsets[i] + len(t.Data)
		}
	}
	defer clear(s.parts) // an idle session must not keep the tensors alive
	return s.conn.Send(s.parts, s.config.TransferTimeout)
}
