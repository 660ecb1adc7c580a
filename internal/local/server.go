// Package local serves sessions to clients on the same machine. It adds what needs one machine: a Unix socket,
// the tickets that admit a client to it, and shared buffers in host or GPU memory, which go to the client as descriptors.
package local

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
)

// closeGrace is how long a client has to read its last reply when the server closes.
const closeGrace = 5 * time.Second

// descriptorsPerSession are its socket and its epoll instance.
const descriptorsPerSession = 2

// Config is what a Server needs.
type Config struct {
	Logger *slog.Logger
	// MaxBytes bounds the shared memory of all sessions.
	MaxBytes int64
	// MaxSessions bounds the connections. There may be four times as many shared buffers.
	MaxSessions int
	// Descriptors returns how many the sessions may hold together. A session may idle for ever, so they must leave some.
	Descriptors func() int
	// CheckCaller, if set, says why a process may have no session, even with a ticket.
	CheckCaller func(net.Conn) error
	Session     session.Config
}

// Server issues tickets, and serves a session to each client that brings one. It opens its socket with the first ticket.
type Server struct {
	config  Config
	budget  budget
	closing context.Context
	close   context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	listener *net.UnixListener
	tickets  tickets
	sessions int
}

// Invitation is the socket for a client to connect to, and the ticket to send in its hello.
type Invitation struct {
	// Socket is a name in Linux's abstract namespace, written with @ for its first byte.
	Socket string `json:"socket"`
	Ticket string `json:"ticket"`
}

// Usage is what the clients hold.
type Usage struct {
	Sessions int   `json:"sessions"`
	Buffers  int   `json:"slots"`
	Bytes    int64 `json:"bytes"`
	MaxBytes int64 `json:"max_bytes"`
}

// New returns a server, which must be closed.
func New(config Config) *Server {
	s := &Server{config: config, budget: budget{maxBytes: config.MaxBytes, maxBuffers: buffersPerSession * config.MaxSessions}}
	s.tickets.grants = map[string]grant{}
	s.closing, s.close = context.WithCancel(context.Background())
	return s
}

// Invite returns a ticket that opens one session with the service, if it is used soon.
func (s *Server) Invite(service session.Service) (Invitation, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		return Invitation{}, fault.Unavailable.Errorf("the server is shutting down")
	}
	if limit := s.maxSessions(); s.sessions >= limit {
		return Invitation{}, fault.OutOfSpace.Errorf("the limit of %d sessions on shared memory is reached (--max-sessions, ulimit -n)", limit)
	}
	if s.listener == nil {
		listener, err := listen("@replayring-" + rand.Text())
		if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
			return Invitation{}, fault.OutOfSpace.Errorf("this server cannot share memory for now: %w", err)
		} else if err != nil {
			return Invitation{}, fault.Conflict.Errorf("this server cannot share memory: %w", err)
		}
		s.listener = listener
		s.running.Go(s.accept)
	}
	return Invitation{s.listener.Addr().String(), s.tickets.issue(service)}, nil
}

// Usage returns the current figures.
func (s *Server) Usage() Usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	buffers, bytes := s.budget.held()
	return Usage{s.sessions, buffers, bytes, s.config.MaxBytes}
}

// Close lets each running call finish, and returns when every session has ended.
func (s *Server) Close() {
	s.mu.Lock()
	s.close()
	if s.listener != nil {
		s.listener.Close()
	}
	s.mu.Unlock()
	s.running.Wait()
}

func (s *Server) accept() {
	for {
		conn, err := s.listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors, which may pass
			s.config.Logger.Warn("cannot accept a local client", "error", err)
			time.Sleep(100 * time.Millisecond)
		case !s.admits(conn) || !s.count(1):
			conn.Close()
		default:
			s.running.Go(func() {
				defer s.count(-1)
				s.serve(conn)
			})
		}
	}
}

// admits comes before a connection is counted, so that other users cannot use up the sessions.
func (s *Server) admits(conn net.Conn) bool {
	if s.config.CheckCaller == nil {
		return true
	}
	err := s.config.CheckCaller(conn)
	if err != nil {
		s.config.Logger.Debug("refused a local client", "error", err)
	}
	return err == nil
}

// serve runs one client's session, and then frees its buffers and closes its socket.
func (s *Server) serve(accepted *net.UnixConn) {
	conn, err := newSocket(accepted)
	if err != nil {
		s.config.Logger.Warn("cannot accept a local client", "error", err)
		return
	}
	defer conn.close()
	shared := &buffers{budget: &s.budget, socket: conn}
	defer shared.close()
	defer func() {
		if cause := recover(); cause != nil {
			s.config.Logger.Error("panic in a local session", "cause", cause, "stack", string(debug.Stack()))
		}
	}()
	// When the server closes, the end of the input wakes a session that is idle or waiting.
	defer context.AfterFunc(s.closing, func() {
		conn.shutdown(false)
		time.AfterFunc(closeGrace, func() { conn.shutdown(true) })
	})()
	client := session.New(conn, conn.peer(), s.config.Session)
	err = client.Hello(func(ticket string) (err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		shared.service, err = s.tickets.redeem(ticket)
		return err
	})
	if err == nil {
		err = client.Serve(s.closing, shared.service, shared)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		s.config.Logger.Debug("a local session ended", "error", err)
	}
}

func (s *Server) maxSessions() int {
	return min(s.config.MaxSessions, s.config.Descriptors()/descriptorsPerSession)
}

// count changes the number of sessions, unless that would pass the limit.
func (s *Server) count(change int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if change > 0 && s.sessions+change > s.maxSessions() {
		return false
	}
	s.sessions += change
	return true
}
