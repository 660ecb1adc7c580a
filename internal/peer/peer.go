// Package peer asks the kernel which user of this machine is at the other end of a connection.
package peer

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
)

// Lookup returns the id of the user at the other end of a connection.
type Lookup func(net.Conn) (uid int, err error)

// Identifier looks up the peers of one process's connections. It is safe for concurrent use.
type Identifier struct {
	tcp    *tcpTable
	tcpErr error // why tcp is nil
}

// Open returns an identifier, which must be closed. It takes its one descriptor now, so no lookup fails for lack of one.
func Open() *Identifier {
	tcp, err := openTCPTable()
	return &Identifier{tcp, err}
}

// Close makes later lookups over TCP fail.
func (id *Identifier) Close() {
	if id.tcp != nil {
		id.tcp.close()
	}
}

// Probe returns an error if this system cannot tell who connects to a listener with this address.
func (id *Identifier) Probe(listening net.Addr) error {
	address, isTCP := listening.(*net.TCPAddr)
	switch {
	case !isTCP:
		return errNoUnixUser
	case id.tcp == nil:
		return id.tcpErr
	}
	return id.tcp.probe(address)
}

// User is a [Lookup] for TCP, with or without TLS, and for Unix sockets.
func (id *Identifier) User(conn net.Conn) (uid int, err error) {
	if secure, is := conn.(*tls.Conn); is {
		conn = secure.NetConn()
	}
	switch conn := conn.(type) {
	case *net.UnixConn:
		return unixUser(conn)
	case *net.TCPConn:
		if id.tcp == nil {
			return 0, id.tcpErr
		}
		return id.tcp.user(conn)
	}
	return 0, fmt.Errorf("a connection of type %T has no user", conn)
}

// CheckOwn returns an error unless a connection comes from this process's user or from root.
func (lookup Lookup) CheckOwn(conn net.Conn) error {
	uid, err := lookup(conn)
	switch own := os.Geteuid(); {
	case err != nil:
		return fmt.Errorf("it cannot tell who is calling: %w", err)
	case uid != own && uid != 0:
		return fmt.Errorf("it runs as uid %d, and the caller is uid %d", own, uid)
	}
	return nil
}
