package session

import (
	"bufio"
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

// maxReadAhead bounds the input that is taken in while a call waits. A hang-up behind more than this is noticed only when the wait ends.
const maxReadAhead = 64 << 10

// NetConn is a [Conn] on a network connection, with or without TLS.
type NetConn struct {
	conn  net.Conn
	ahead []byte // read, and not yet received
	err   error  // what ended the input after ahead
}

// NewNetConn takes a connection, and the bytes that have been read from it already.
func NewNetConn(conn net.Conn, read []byte) *NetConn {
	return &NetConn{conn: conn, ahead: slices.Clone(read)}
}

// Receive implements [Conn].
func (c *NetConn) Receive(p []byte, deadline time.Time) (int, error) {
	if len(c.ahead) > 0 {
		n := copy(p, c.ahead)
		if c.ahead = c.ahead[n:]; len(c.ahead) == 0 {
			c.ahead = nil
		}
		return n, nil
	}
	if c.err != nil {
		return 0, c.err
	}
	_ = c.conn.SetReadDeadline(deadline) // if the connection is closed, the read says so
	return c.conn.Read(p)
}

// joiners gather a reply's small parts, each of which would be a TLS record and a system call of its own.
var joiners = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 64<<10) }}

// Send implements [Conn].
func (c *NetConn) Send(parts [][]byte, timeout time.Duration) error {
	_ = c.conn.SetWriteDeadline(time.Now().Add(timeout))
	buffers := net.Buffers(parts)
	if _, hasWritev := c.conn.(*net.TCPConn); hasWritev {
		_, err := buffers.WriteTo(c.conn)
		return err
	}
	out := joiners.Get().(*bufio.Writer)
	defer joiners.Put(out)
	defer out.Reset(nil)
	out.Reset(c.conn)
	_, _ = buffers.WriteTo(out) // Flush repeats the error
	return out.Flush()
}

// Interrupt implements [Conn].
func (c *NetConn) Interrupt() { c.conn.Close() }

// WatchHangUp implements [Conn]. The end of the input shows only by reading up to it.
func (c *NetConn) WatchHangUp() (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	_ = c.conn.SetReadDeadline(time.Time{})
	done := make(chan struct{})
	go func() {
		defer close(done)
		if c.readAhead(); c.err != nil {
			cancel()
		}
	}()
	return ctx, func() {
		_ = c.conn.SetReadDeadline(time.Unix(1, 0))
		<-done
		cancel()
	}
}

// readAhead returns when the input has ended, at the read deadline, or with maxReadAhead bytes in hand.
func (c *NetConn) readAhead() {
	for c.err == nil && len(c.ahead) < maxReadAhead {
		c.ahead = slices.Grow(c.ahead, 512)
		n, err := c.conn.Read(c.ahead[len(c.ahead):cap(c.ahead)])
		c.ahead = c.ahead[:len(c.ahead)+n]
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		c.err = err
	}
}
