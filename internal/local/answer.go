package local

import (
	"slices"

	"github.com/replayring/replayring/tensor"
)

// maxStarted bounds the calls that hold their memory while they wait for an answer. It covers the deepest prefetch.
const maxStarted = 65

// answerSoon answers a call that has started. If its work is on a GPU, that is put off while more requests
// have already arrived, so that one wait serves them all.
func (c *session) answerSoon(r call) error {
	if c.started = append(c.started, r); r.result.UsesGPU() && len(c.started) < maxStarted {
		return nil
	}
	return c.answerStarted()
}

// answerStarted answers the started calls, in order. It comes before the session blocks, or sends any other reply.
func (c *session) answerStarted() error {
	started := c.started
	c.started = c.started[:0]
	defer release(started)
	for _, r := range started {
		if err := c.answer(r); err != nil {
			return err
		}
	}
	return nil
}

// release waits for the calls' work, and ends the life of their memory.
func release(started []call) {
	for _, r := range started {
		r.result.Release()
		r.releaseBody()
	}
	clear(started)
}

var padding [64]byte

func (c *session) answer(r call) error {
	result := r.result
	if err := result.Wait(); err != nil {
		return c.refuseCall(r, err)
	}
	defer c.server.config.Observe(r.target, r.began, nil)
	text, err := c.layout.change(r.epoch, result, r.flags&idsOnHost != 0 && c.copyIDs(r))
	if err != nil {
		return err
	}
	done := reply{op: opCall, status: statusOK, text: text, size: result.Size}
	if result.Placed {
		done.slot = r.slot
		return c.send(done)
	}
	parts, end := [][]byte{done.append(nil)}, 0
	for i, t := range result.Outputs {
		parts = append(parts, padding[:result.Offsets[i]-end], t.Data)
		end = result.Offsets[i] + len(t.Data)
	}
	return c.conn.send(nil, parts...)
}

// copyIDs writes the ids of results that are in a slot to the host slot that goes with it, and reports whether it could.
func (c *session) copyIDs(r call) bool {
	i := slices.IndexFunc(r.result.Outputs, func(t tensor.Tensor) bool { return t.Name == "_id" })
	if i < 0 || !r.result.Placed || r.slot >= idSlotOffset {
		return false
	}
	ids, into := r.result.Outputs[i].Data, c.slots[r.slot+idSlotOffset]
	return into != nil && copy(into.Host, ids) == len(ids)
}
