// Package session serves framed, pipelined calls on any connection. A client may send several requests ahead.
// They run one at a time, and each gets one reply, in request order.
//
// The caller provides the connection, decides what the client may do, and may add memory that is shared with it.
package session

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

const (
	maxHelloBytes = 64
	helloTimeout  = 10 * time.Second
)

// Conn is a connection to one client. A session calls one method at a time.
type Conn interface {
	// Receive reads as an io.Reader does, and fails at the deadline unless that is zero.
	Receive(p []byte, deadline time.Time) (int, error)
	// Send writes all the parts, or fails if the client takes longer than the timeout. It may modify the slice.
	Send(parts [][]byte, timeout time.Duration) error
	// WatchHangUp returns a context that ends when the client stops sending. It must lose no input.
	// No other method is called until stop has returned.
	WatchHangUp() (ctx context.Context, stop func())
	// Interrupt makes a Receive or Send in progress fail, and all later ones. Any goroutine may call it, at any time.
	Interrupt()
}

// Service is the routes that one client may call. It gets one call at a time.
type Service interface {
	// Buffer lends aligned memory for a request's body, or refuses that size.
	Buffer(size uint64) (data []byte, release func(), err error)
	// Prepare reads a call, whose target is a data route's path and query.
	Prepare(target string, body []byte) (*graph.Program, graph.Request, error)
	// Explain adds to the refusal of a call what its client needs to retry it.
	Explain(target string, refusal error) error
}

// Config is what the sessions of one server have in common.
type Config struct {
	// MaxText bounds a request's text.
	MaxText int
	// TransferTimeout is how long a client has to finish a request, and again to read a reply.
	TransferTimeout time.Duration
	// Refuse gives the HTTP status and the body for an error.
	Refuse func(error) (status int, problem []byte)
	// Observe is told of each call that has ended, with the error that it was refused for.
	Observe func(target string, began time.Time, refusal error)
}

// Session is the server's side of one connection. It is for one goroutine.
//
// Its methods return an error only when the session cannot go on. A refused request is just a reply.
type Session struct {
	config  Config
	conn    Conn
	client  string
	named   context.Context // has the client's name, and never ends
	service Service
	buffers Buffers

	in       *bufio.Reader
	deadline time.Time // for reads. It is zero between requests, when a client may idle for ever
	header   []byte    // reused for each reply
	parts    [][]byte  // reused for each reply
	layout   layout    // the last one sent
	pending  []call    // committed and not yet answered, oldest first
}

// New returns a session on conn, which stays the caller's to close. Monitoring shows client as the name of a waiting call.
func New(conn Conn, client string, config Config) *Session {
	s := &Session{config: config, conn: conn, client: client, named: inspect.WithClient(context.Background(), client)}
	s.in = bufio.NewReader(input{s})
	return s
}

// Hello answers the first request, by whether check accepts its text. Any request but a hello is checked as an empty text.
// A caller that already knows who the client is may go straight to Serve.
func (s *Session) Hello(check func(text string) error) error {
	s.limitReads(helloTimeout)
	defer s.unlimitReads()
	r, text, err := s.readRequest(maxHelloBytes)
	if err != nil {
		return err
	}
	if r.kind != helloFrame {
		text = ""
	}
	if err := check(text); err != nil {
		return s.refuseAndEnd(r, err)
	}
	return s.send(reply{kind: helloFrame, status: statusOK}, nil)
}

// Serve answers requests until the connection fails or the client breaks the protocol. It returns io.EOF if the client
// has closed the connection.
//
// Once ctx has ended, Serve finishes the request in hand and returns nil. To wake an idle session, end its connection's input.
func (s *Session) Serve(ctx context.Context, service Service, buffers Buffers) (err error) {
	s.service, s.buffers = service, buffers
	defer func() { release(s.pending) }() // only a panic leaves any
	for err == nil && ctx.Err() == nil {
		err = s.serveRequest()
	}
	return cmp.Or(err, s.flush())
}

func (s *Session) serveRequest() error {
	r, text, err := s.readRequest(s.config.MaxText)
	switch {
	case err != nil:
		return err
	case r.kind == callFrame && r.flags&flagStream != 0:
		return s.serveStream(call{request: r, target: text, began: time.Now()})
	case r.kind == callFrame:
		return s.serveCall(call{request: r, target: text, began: time.Now()})
	case r.kind == mapFrame:
		return s.serveMap(r, text)
	}
	return s.refuseAndEnd(r, fault.Malformed.Errorf("got the operation %d, want %d or %d", r.kind, mapFrame, callFrame))
}

// readRequest reads a header and its text, and leaves any body unread.
func (s *Session) readRequest(maxText int) (r request, text string, err error) {
	header, err := s.in.Peek(headerBytes)
	if err != nil {
		return r, "", err
	}
	r = parseRequest(header)
	_, _ = s.in.Discard(headerBytes) // cannot fail after Peek
	if int64(r.textBytes) > int64(maxText) {
		return r, "", s.refuseAndEnd(r, fault.TooLarge.Errorf("the request's text has %d bytes; the limit is %d", r.textBytes, maxText))
	}
	data := make([]byte, r.textBytes)
	err = s.readFull(data)
	return r, string(data), err
}

// readFull reads more of a request that has begun, within the transfer timeout unless a deadline is already set.
func (s *Session) readFull(data []byte) error {
	if len(data) > s.in.Buffered() && s.deadline.IsZero() {
		s.limitReads(s.config.TransferTimeout)
		defer s.unlimitReads()
	}
	_, err := io.ReadFull(s.in, data)
	return err
}

func (s *Session) limitReads(timeout time.Duration) { s.deadline = time.Now().Add(timeout) }

func (s *Session) unlimitReads() { s.deadline = time.Time{} }

// input is what the session's bufio.Reader reads from, once it has used up the bytes that had arrived.
// The client may be waiting for replies before it sends more, so those go out first.
type input struct{ s *Session }

func (in input) Read(p []byte) (int, error) {
	if err := in.s.flush(); err != nil {
		return 0, err
	}
	return in.s.conn.Receive(p, in.s.deadline)
}

func (s *Session) refuseAndEnd(r request, cause error) error {
	return errors.Join(cause, s.refuse(r, cause))
}
