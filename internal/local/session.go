package local

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime/debug"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

const maxTicket = 64

// session is one client's connection. It runs its requests one at a time, and answers them in order.
type session struct {
	server  *Server
	conn    *socket
	in      *bufio.Reader
	out     []byte
	service Service
	slots   [256]*slot // by number
	layout  layout     // the last that the client got
	peer    string     // its name among the waiters
	started []call     // committed, and not yet answered
}

func (s *Server) serve(accepted *net.UnixConn) {
	conn, err := newSocket(accepted, s.config.TransferTimeout)
	if err != nil {
		s.config.Logger.Warn("cannot accept a local client", "error", err)
		return
	}
	c := &session{server: s, conn: conn, peer: conn.peer()}
	c.in = bufio.NewReader(c)
	defer c.end()
	defer context.AfterFunc(s.closing, c.dismiss)()
	err = c.greet()
	for err == nil && s.closing.Err() == nil {
		err = c.serveRequest()
	}
	if err = cmp.Or(err, c.answerStarted()); err != nil && !errors.Is(err, io.EOF) {
		s.config.Logger.Debug("a local session ended", "error", err)
	}
}

// Read is called when the requests that had arrived are used up, and the client may be waiting for their replies.
func (c *session) Read(p []byte) (int, error) {
	if err := c.answerStarted(); err != nil {
		return 0, err
	}
	return c.conn.Read(p)
}

// dismiss ends the session's reading now, and a write that the client does not take a little later.
func (c *session) dismiss() {
	c.conn.shutdown(false)
	time.AfterFunc(closeGrace, func() { c.conn.shutdown(true) })
}

func (c *session) end() {
	if cause := recover(); cause != nil {
		c.server.config.Logger.Error("panic in a local session", "cause", cause, "stack", string(debug.Stack()))
	}
	release(c.started)
	for number := range c.slots {
		c.unmap(uint8(number))
	}
	c.conn.close()
}

func (c *session) greet() error {
	c.conn.readBy = time.Now().Add(helloTime)
	defer c.endTransfer()
	r, ticket, err := c.read(maxTicket)
	if err != nil {
		return err
	}
	if r.op != opHello {
		ticket = ""
	}
	if c.service, err = c.server.redeem(ticket); err != nil {
		return errors.Join(err, c.refuse(r, err))
	}
	return c.send(reply{op: opHello, status: statusOK})
}

// serveRequest returns an error only if the session cannot go on.
func (c *session) serveRequest() error {
	r, text, err := c.read(c.server.config.MaxText)
	switch {
	case err != nil:
		return err
	case r.op == opCall:
		return c.startCall(call{request: r, target: text, began: time.Now()})
	case r.op == opMap:
		return c.mapSlot(r, text)
	}
	err = fault.Malformed.Errorf("got the operation %d, want %d or %d", r.op, opMap, opCall)
	return errors.Join(err, c.refuse(r, err))
}

func (c *session) read(textLimit int) (r request, text string, err error) {
	header, err := c.in.Peek(headerBytes)
	if err != nil {
		return r, "", err
	}
	r = parseRequest(header)
	if _, err := c.in.Discard(headerBytes); err != nil {
		return r, "", err
	}
	if int64(r.text) > int64(textLimit) {
		err := fault.TooLarge.Errorf("the request's text has %d bytes; the limit is %d", r.text, textLimit)
		return r, "", errors.Join(err, c.refuse(r, err))
	}
	data := make([]byte, r.text)
	if err := c.readFull(data); err != nil {
		return r, "", err
	}
	return r, string(data), nil
}

// readFull reads the rest of a request that has begun. Between requests a session may idle for ever.
func (c *session) readFull(data []byte) error {
	if len(data) > c.in.Buffered() && c.service != nil {
		c.beginTransfer()
		defer c.endTransfer()
	}
	_, err := io.ReadFull(c.in, data)
	return err
}

// beginTransfer gives the client the transfer timeout to send the rest of a request.
func (c *session) beginTransfer() { c.conn.readBy = time.Now().Add(c.server.config.TransferTimeout) }

func (c *session) endTransfer() { c.conn.readBy = time.Time{} }

func (c *session) send(r reply) error {
	c.out = r.append(c.out[:0])
	return c.conn.send(nil, c.out)
}

func (c *session) refuse(r request, cause error) error {
	if err := c.answerStarted(); err != nil {
		return err
	}
	status, problem := c.server.config.Refuse(cause)
	return c.send(reply{op: r.op, slot: r.slot, status: status, text: problem})
}

// mapSlot passes the client the descriptor of a new slot. A size of 0 only frees the old one.
func (c *session) mapSlot(r request, text string) error {
	if r.slot == 0 {
		return c.refuse(r, fault.Invalid.Errorf("got the slot 0, want 1 to 255"))
	}
	if err := c.answerStarted(); err != nil {
		return err
	}
	c.unmap(r.slot)
	done := reply{op: opMap, slot: r.slot, status: statusOK}
	if r.size == 0 {
		return c.send(done)
	}
	var made *slot
	var file *os.File
	var err error
	if text == "" {
		made, file, err = c.server.memory.newSlot(r.size)
	} else {
		made, file, done.text, err = c.newGPUSlot(r.size, text)
	}
	if err != nil {
		return c.refuse(r, err)
	}
	defer file.Close()
	c.slots[r.slot], done.size = made, made.Size
	if err := c.conn.send(file, done.append(nil)); err != nil {
		return fmt.Errorf("passing a slot: %w", err)
	}
	return nil
}

func (c *session) unmap(number uint8) {
	if old := c.slots[number]; old != nil {
		c.slots[number] = nil
		old.free()
	}
}
