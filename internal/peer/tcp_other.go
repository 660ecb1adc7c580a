//go:build !linux

package peer

import (
	"errors"
	"net"
)

// Since openTCPTable fails, nothing reaches the methods.
type tcpTable struct{}

func openTCPTable() (*tcpTable, error) {
	return nil, errors.New("only Linux tells who connects over TCP")
}

func (*tcpTable) close()                         {}
func (*tcpTable) probe(*net.TCPAddr) error       { return errors.ErrUnsupported }
func (*tcpTable) user(*net.TCPConn) (int, error) { return 0, errors.ErrUnsupported }
