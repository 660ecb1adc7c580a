//go:build !linux

package local

import (
	"errors"
	"net"
	"os"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/session"
)

// Since listen fails, nothing reaches the functions after it.

func listen(string) (*net.UnixListener, error) { return nil, errors.New("that needs Linux") }

func shareHost(int) (device.Span, *os.File, error) { return device.Span{}, nil, errors.ErrUnsupported }

func unshareHost(device.Span) {}

type socket struct {
	session.Conn
	attached *os.File
}

func newSocket(*net.UnixConn) (*socket, error) { return nil, errors.ErrUnsupported }

func (*socket) peer() string  { return "" }
func (*socket) shutdown(bool) {}
func (*socket) close()        {}
