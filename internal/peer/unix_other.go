//go:build !linux && !darwin

package peer

import (
	"errors"
	"net"
)

var errNoUnixUser = errors.New("only Linux and macOS tell who connects to a Unix socket")

func unixUser(*net.UnixConn) (int, error) { return 0, errNoUnixUser }
