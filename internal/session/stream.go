package session

import (
	"cmp"
	"encoding/json"
	"io"
	"math"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// serveStream publishes or fetches weights, whose file passes through a shared buffer. It is the session's last call.
func (s *Session) serveStream(c call) error {
	if err := s.flush(); err != nil {
		return err
	}
	through := &ring{s: s, memory: s.buffers.Span(c.buffer).Host}
	c.buffer = 0 // no result goes there
	program, request, refusal := s.service.Prepare(c.target, nil)
	var err error
	switch {
	case refusal != nil:
	case len(through.memory) == 0:
		refusal = fault.Invalid.Errorf("a stream needs a slot in host memory")
	case program.Verb() == graph.Publish:
		refusal, err = s.publish(c, program, request, through)
	case program.Verb() == graph.Fetch:
		refusal, err = s.fetch(c, program, request, through)
	default:
		refusal = fault.Invalid.Errorf("only publish and fetch are streams")
	}
	if refusal != nil {
		err = s.refuseCall(c, refusal)
	}
	if err == nil { // the client may still be reporting progress
		s.limitReads(s.config.TransferTimeout)
		_, err = io.Copy(io.Discard, s.in)
	}
	return cmp.Or(err, io.EOF)
}

func (s *Session) publish(c call, program *graph.Program, request graph.Request, through *ring) (refusal, fatal error) {
	file := io.LimitReader(through, int64(min(c.size, math.MaxInt64)))
	if c.result, refusal = program.Publish(s.named, request, file, s.conn.Interrupt); refusal != nil {
		return refusal, nil
	}
	defer c.result.Release()
	return nil, s.answer(c)
}

func (s *Session) fetch(c call, program *graph.Program, request graph.Request, through *ring) (refusal, fatal error) {
	ctx, stop := s.conn.WatchHangUp()
	result, pinned, refusal := program.Fetch(inspect.WithClient(ctx, s.client), request, s.conn.Interrupt)
	if stop(); refusal != nil {
		return refusal, nil
	}
	defer s.config.Observe(c.target, c.began, nil)
	defer pinned.Release()
	text, _ := json.Marshal(map[string]any{"timeline": result.Program().Timeline(), "version": pinned.Version()}) // these always marshal
	result.Release()
	if err := s.send(reply{kind: callFrame, status: statusOK, text: text, size: pinned.FileSize()}, nil); err != nil {
		return nil, err
	}
	through.credit = len(through.memory)
	if err := pinned.Send(through); err != nil {
		return nil, err
	}
	return nil, through.report()
}

// ring is one end of a stream through a shared buffer, whose bytes wrap round. Each end reports how many it has written or read,
// which lets the other move as many more. So the two copy at the same time, through memory that stays in the cache.
type ring struct {
	s          *Session
	memory     []byte
	at         int
	credit     int // how many bytes this end may move
	unreported int
}

// ringSteps is how many reports an end makes on its way round, if it never has to wait.
const ringSteps = 4

func (r *ring) Read(into []byte) (int, error) {
	return r.move(func(shared []byte) int { return copy(into, shared) })
}

func (r *ring) Write(data []byte) (written int, err error) {
	for n := 0; written < len(data) && err == nil; written += n {
		n, err = r.move(func(shared []byte) int { return copy(shared, data[written:]) })
	}
	return written, err
}

// move waits until some of the ring is this end's, and passes that to a function that returns how much it has used.
func (r *ring) move(use func(shared []byte) int) (int, error) {
	if r.credit == 0 {
		if err := r.awaitCredit(); err != nil {
			return 0, err
		}
	}
	step := max(1, len(r.memory)/ringSteps)
	n := use(r.memory[r.at:][:min(r.credit, len(r.memory)-r.at, step-r.unreported)])
	if r.at, r.credit, r.unreported = (r.at+n)%len(r.memory), r.credit-n, r.unreported+n; r.unreported < step {
		return n, nil
	}
	return n, r.report()
}

func (r *ring) report() error {
	moved := r.unreported
	if r.unreported = 0; moved == 0 {
		return nil
	}
	return r.s.send(reply{kind: progressFrame, status: statusOK, size: moved}, nil)
}

func (r *ring) awaitCredit() error {
	if err := r.report(); err != nil {
		return err
	}
	r.s.limitReads(r.s.config.TransferTimeout)
	defer r.s.unlimitReads()
	header := make([]byte, headerBytes)
	if err := r.s.readFull(header); err != nil {
		return fault.Malformed.Errorf("the client has stopped: %s", err.Error()) // an io.EOF must not pass for the end of the file
	}
	progress := parseRequest(header)
	if progress.kind != progressFrame || progress.textBytes > 0 || progress.size == 0 || progress.size > uint64(len(r.memory)) {
		return fault.Malformed.Errorf("got the operation %d with the size %d, want %d with no text and a size from 1 to %d",
			progress.kind, progress.size, progressFrame, len(r.memory))
	}
	r.credit = int(progress.size)
	return nil
}
