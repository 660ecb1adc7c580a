package api

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
)

const (
	// sessionProtocol is the value of the Upgrade header, and the text of the session's hello.
	sessionProtocol = "replayring-session"
	switching       = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + sessionProtocol + "\r\n\r\n"
	// closeGrace is how long a client has to read its last reply when the server closes.
	closeGrace = 5 * time.Second
)

// upgrades is the sessions on connections that began as HTTP, which an http.Server no longer looks after.
type upgrades struct {
	closing context.Context
	close   context.CancelFunc
	mu      sync.Mutex // orders the start of a session and the end of all
	running sync.WaitGroup
}

// begin counts a session as running, unless the server is closing.
func (u *upgrades) begin() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.closing.Err() != nil {
		return false
	}
	u.running.Add(1)
	return true
}

func (u *upgrades) end() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.close()
}

// upgrade turns the request's connection into a session with the request's rights.
func (h *Handler) upgrade(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if !strings.EqualFold(r.Header.Get("Upgrade"), sessionProtocol) || r.ProtoMajor != 1 || r.ContentLength != 0 {
		return fault.Invalid.Errorf("a session needs HTTP/1.1, the header Upgrade: %s, which a proxy may have dropped, and no body", sessionProtocol)
	}
	for _, name := range [...]string{"Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip"} {
		if r.Header[name] != nil && !h.config.ProxiedSessions {
			return fault.Forbidden.Errorf("the request has the header %s, and a session's calls would bypass that proxy's rules; see --proxied-sessions", name)
		}
	}
	if !h.upgrades.begin() {
		return fault.Unavailable.Errorf("the server is shutting down")
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		h.upgrades.running.Done()
		return fault.Conflict.Errorf("this connection cannot become a session: %w", err)
	}
	read, _ := buffered.Peek(buffered.Reader.Buffered()) // cannot fail
	upgraded := &upgradedConn{NetConn: session.NewNetConn(conn, read), conn: conn, handler: h}
	go func() {
		defer h.upgrades.running.Done()
		if err := upgraded.serve(grant); err != nil && !errors.Is(err, io.EOF) {
			h.config.Logger.Debug("a session ended", "client", conn.RemoteAddr().String(), "error", err)
		}
	}()
	return nil
}

// upgradedConn keeps a session to the limits of an HTTP connection. Between requests it is idle, so it times out and may make way.
type upgradedConn struct {
	*session.NetConn
	conn    net.Conn
	handler *Handler

	mu     sync.Mutex // keeps a request from being read while the server is closing its connection
	isIdle bool
}

func (c *upgradedConn) serve(grant *access.Grant) error {
	h := c.handler
	defer h.open.remove(c.conn)
	defer closeNow(c.conn)
	defer func() {
		if cause := recover(); cause != nil {
			h.config.Logger.Error("panic in a session", "cause", cause, "stack", string(debug.Stack()))
		}
	}()
	ctx, end := context.WithCancel(h.upgrades.closing)
	defer end()
	defer context.AfterFunc(h.upgrades.closing, c.closeSoon)()

	if err := c.Send([][]byte{[]byte(switching)}, h.config.TransferTimeout); err != nil {
		return err
	}
	client := session.New(c, c.conn.RemoteAddr().String(), h.sessionConfig("session"))
	if err := client.Hello(checkProtocol); err != nil {
		return err
	}
	return client.Serve(ctx, &sessionService{Handler: h, grant: grant, giveUpConnection: end}, session.NoBuffers{})
}

func checkProtocol(hello string) error {
	if hello != sessionProtocol {
		return fault.Malformed.Errorf("the session must begin with a hello whose text is %s", sessionProtocol)
	}
	return nil
}

// Receive gets no deadline only between requests.
func (c *upgradedConn) Receive(p []byte, deadline time.Time) (int, error) {
	if !deadline.IsZero() {
		return c.NetConn.Receive(p, deadline)
	}
	if !c.setIdle(true) {
		return 0, net.ErrClosed
	}
	n, err := c.NetConn.Receive(p, time.Now().Add(c.handler.config.IdleTimeout))
	if !c.setIdle(false) {
		return 0, net.ErrClosed
	}
	return n, err
}

// setIdle reports whether the server is still open.
func (c *upgradedConn) setIdle(is bool) bool {
	state := http.StateActive
	if is {
		state = http.StateIdle
	}
	c.handler.open.change(c.conn, state)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isIdle = is
	return c.handler.upgrades.closing.Err() == nil
}

// closeSoon ends an idle session at once, and lets a busy one finish its call.
func (c *upgradedConn) closeSoon() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isIdle {
		closeNow(c.conn)
	} else {
		time.AfterFunc(closeGrace, func() { closeNow(c.conn) })
	}
}

// closeNow closes the connection beneath any TLS, whose own Close may wait for the peer.
func closeNow(conn net.Conn) {
	if secure, is := conn.(*tls.Conn); is {
		conn = secure.NetConn()
	}
	conn.Close()
}
