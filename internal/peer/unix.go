//go:build linux || darwin

package peer

import (
	"errors"
	"net"
	"syscall"
)

// errNoUnixUser is nil, since this system tells who connects to a Unix socket.
var errNoUnixUser error

func unixUser(conn *net.UnixConn) (uid int, err error) {
	err = withDescriptor(conn, func(fd int) (err error) {
		uid, err = connectedUser(fd)
		return err
	})
	return uid, err
}

// withDescriptor calls use with a connection's descriptor.
func withDescriptor(conn syscall.Conn, use func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var failed error
	err = raw.Control(func(fd uintptr) { failed = use(int(fd)) })
	return errors.Join(err, failed)
}
