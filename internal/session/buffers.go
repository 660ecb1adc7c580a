package session

import (
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Buffers is the memory that one client shares with the server, as buffers numbered from 1 to 255.
// The protocol and its error messages call such a buffer a slot.
//
// The client can write to a buffer at any moment, so a body is copied out before anything checks it,
// and results are never read back.
type Buffers interface {
	// Map frees the buffer with this number, and makes a new one of at least size bytes unless size is 0.
	// It gets the request's text and returns the reply's. That reply is the next thing that the session sends.
	Map(number uint8, size uint64, text string) (replyText []byte, err error)
	// Span returns a buffer's memory, which is empty if the number is not mapped.
	Span(number uint8) device.Span
	// Inputs returns the tensors that lie in a buffer, given a JSON list of [Place].
	Inputs(number uint8, places string) ([]graph.SharedInput, error)
	// CopyIDs copies the _id of a finished result, which lies in this buffer, to where the client reads it more cheaply.
	// It reports whether there is such a place.
	CopyIDs(number uint8, result *graph.Result) bool
}

func (s *Session) serveMap(r request, text string) error {
	if r.buffer == 0 {
		return s.refuse(r, fault.Invalid.Errorf("got the slot 0, want 1 to 255"))
	}
	if err := s.flush(); err != nil { // a pending call may still be writing to the buffer that is about to be freed
		return err
	}
	replyText, err := s.buffers.Map(r.buffer, r.size, text)
	if err != nil {
		return s.refuse(r, err)
	}
	return s.send(reply{kind: mapFrame, buffer: r.buffer, status: statusOK, text: replyText, size: s.buffers.Span(r.buffer).Size}, nil)
}

// NoBuffers is the [Buffers] of a client that shares no memory.
type NoBuffers struct{}

var errNoBuffers = fault.Conflict.Errorf("this session shares no memory; POST /v1/local leads to one that does")

// Map implements [Buffers].
func (NoBuffers) Map(uint8, uint64, string) ([]byte, error) { return nil, errNoBuffers }

// Span implements [Buffers].
func (NoBuffers) Span(uint8) device.Span { return device.Span{} }

// Inputs implements [Buffers].
func (NoBuffers) Inputs(uint8, string) ([]graph.SharedInput, error) { return nil, errNoBuffers }

// CopyIDs implements [Buffers].
func (NoBuffers) CopyIDs(uint8, *graph.Result) bool { return false }
