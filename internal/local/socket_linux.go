package local

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const maxParts = 1024 // IOV_MAX

// socket is a session's connection. It implements session.Conn with plain system calls.
//
// It stays out of Go's network poller, which would wake an idle thread whenever the client sends or reads, even while
// the session is busy. That slows small batches by 10 to 20%. Instead the socket has an epoll instance of its own, and
// only that is in Go's poller. It is armed for one event when the session has to wait, and is silent otherwise.
//
// Only the session's goroutine may use a socket, apart from shutdown.
type socket struct {
	fd, epollFD int
	file, epoll *os.File // own the two descriptors
	attached    *os.File // goes to the client with the next Send, which closes it
}

// newSocket takes over conn, which it closes.
func newSocket(conn *net.UnixConn) (*socket, error) {
	defer conn.Close()
	s := &socket{}
	err := net.ErrClosed
	control(conn, func(fd uintptr) { s.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return nil, err
	}
	// os.NewFile adds a descriptor to Go's poller if it is non-blocking, so it must be blocking for that moment.
	err = unix.SetNonblock(s.fd, false)
	s.file = os.NewFile(uintptr(s.fd), "session")
	if err = errors.Join(err, unix.SetNonblock(s.fd, true)); err == nil {
		s.epollFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	}
	if err == nil {
		err = errors.Join(unix.SetNonblock(s.epollFD, true),
			unix.EpollCtl(s.epollFD, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
		s.epoll = os.NewFile(uintptr(s.epollFD), "epoll")
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// control calls use with a descriptor, unless that has been closed.
func control(owner syscall.Conn, use func(fd uintptr)) {
	if raw, err := owner.SyscallConn(); err == nil {
		_ = raw.Control(use)
	}
}

func (s *socket) close() {
	s.file.Close()
	s.epoll.Close()
}

// shutdown ends reading, and with all set writing too. Any goroutine may call it.
func (s *socket) shutdown(all bool) {
	how := unix.SHUT_RD
	if all {
		how = unix.SHUT_RDWR
	}
	control(s.file, func(fd uintptr) { _ = unix.Shutdown(int(fd), how) }) // fails only if the client has gone
}

func (s *socket) Interrupt() { s.shutdown(true) }

// peer names the process at the other end. One in another PID namespace has no number here.
func (s *socket) peer() string {
	if peer, err := unix.GetsockoptUcred(s.fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && peer.Pid != 0 {
		return "process " + strconv.Itoa(int(peer.Pid))
	}
	return "a local process"
}

func (s *socket) Receive(p []byte, deadline time.Time) (int, error) {
	for {
		n, err := unix.Read(s.fd, p)
		switch {
		case err == nil && n == 0 && len(p) > 0:
			return 0, io.EOF
		case err == nil:
			return n, nil
		case errors.Is(err, unix.EAGAIN):
			err = s.await(unix.EPOLLIN, deadline)
		}
		if err != nil {
			return 0, err
		}
	}
}

func (s *socket) Send(parts [][]byte, timeout time.Duration) error {
	var rights []byte
	if file := s.attached; file != nil {
		defer file.Close()
		rights, s.attached = unix.UnixRights(int(file.Fd())), nil
	}
	var deadline time.Time
	for len(parts) > 0 {
		n, err := unix.SendmsgBuffers(s.fd, parts[:min(len(parts), maxParts)], rights, nil, unix.MSG_NOSIGNAL)
		if err == nil {
			parts, rights = skip(parts, n), nil
		} else if errors.Is(err, unix.EAGAIN) {
			if deadline.IsZero() {
				deadline = time.Now().Add(timeout)
			}
			err = s.await(unix.EPOLLOUT, deadline)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// skip drops the first n bytes of parts.
func skip(parts [][]byte, n int) [][]byte {
	for ; len(parts) > 0 && n >= len(parts[0]); parts = parts[1:] {
		n -= len(parts[0])
	}
	if n > 0 {
		parts[0] = parts[0][n:]
	}
	return parts
}

func (s *socket) await(events uint32, deadline time.Time) error {
	if err := s.epoll.SetReadDeadline(deadline); err != nil {
		return err
	}
	return s.awaitEvent(events)
}

// awaitEvent returns when the socket has one of the events or has failed, or at the read deadline of s.epoll.
func (s *socket) awaitEvent(events uint32) error {
	raw, err := s.epoll.SyscallConn()
	if err == nil {
		err = unix.EpollCtl(s.epollFD, unix.EPOLL_CTL_MOD, s.fd, &unix.EpollEvent{Events: events | unix.EPOLLONESHOT})
	}
	if err != nil {
		return err
	}
	return raw.Read(func(epoll uintptr) bool {
		var event [1]unix.EpollEvent
		n, _ := unix.EpollWait(int(epoll), event[:], 0)
		return n > 0
	})
}

// hangUpContext ends when the client closes the socket, or only its sending side. The goroutine that watches for that may
// lag, so Err asks the kernel itself. A call that is about to commit therefore sees every hang-up that came before.
type hangUpContext struct {
	context.Context
	fd int
}

func (p hangUpContext) Err() error {
	polled := []unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLRDHUP}}
	n, err := unix.Poll(polled, 0)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Poll(polled, 0)
	}
	if n > 0 {
		return context.Canceled
	}
	return p.Context.Err()
}

func (s *socket) WatchHangUp() (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	_ = s.epoll.SetReadDeadline(time.Time{}) // fails only after close
	go func() {
		defer cancel()
		_ = s.awaitEvent(unix.EPOLLRDHUP) // returns at a hang-up, or when stop sets a deadline in the past
	}()
	return hangUpContext{ctx, s.fd}, func() {
		_ = s.epoll.SetReadDeadline(time.Unix(1, 0))
		<-ctx.Done()
	}
}
