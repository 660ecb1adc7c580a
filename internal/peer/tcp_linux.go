package peer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// tcpTable finds this machine's TCP sockets by their addresses, through sock_diag(7). A query is one lookup
// in the kernel's hash table, so its cost does not grow with the number of sockets, as reading /proc/net/tcp does.
type tcpTable struct {
	mu  sync.Mutex // held from a query until its answer
	fd  int
	seq uint32
}

// socketID is struct inet_diag_sockid. Ports and addresses are in network order.
type socketID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                uint64
}

// query is a netlink header and struct inet_diag_req_v2.
type query struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	ID                              socketID
}

// socketInfo is struct inet_diag_msg.
type socketInfo struct {
	_          [4]uint8 // the family, the state and two timers
	ID         socketID
	_          [3]uint32 // a timer and the queues' lengths
	UID, Inode uint32
}

const (
	loopbackInterface = 1 // in every network namespace. Naming it also finds a socket that is bound to it
	anyCookie         = math.MaxUint64
)

var errGone = errors.New("its socket is closed, or is not on this machine")

func openTCPTable() (*tcpTable, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, os.NewSyscallError("sock_diag", err)
	}
	return &tcpTable{fd: fd}, nil
}

func (t *tcpTable) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	unix.Close(t.fd)
	t.fd = -1
}

// probe checks that the kernel gives this process's user as the owner of one of its own listeners.
func (t *tcpTable) probe(listening *net.TCPAddr) error {
	uid, err := t.owner(listening.AddrPort(), netip.AddrPort{})
	if err == nil && uid != os.Geteuid() {
		err = fmt.Errorf("sock_diag gives uid %d for the server's own socket", uid)
	}
	return err
}

// user returns the owner of the socket at the other end of conn.
func (t *tcpTable) user(conn *net.TCPConn) (int, error) {
	theirs, _ := conn.RemoteAddr().(*net.TCPAddr)
	ours, _ := conn.LocalAddr().(*net.TCPAddr)
	uid, err := t.owner(theirs.AddrPort(), ours.AddrPort())
	if err != nil {
		return 0, err
	}
	// After a reset, the same addresses may belong to another user's connection.
	if withDescriptor(conn, func(fd int) error { _, err := unix.Getpeername(fd); return err }) != nil {
		return 0, errGone
	}
	return uid, nil
}

// owner returns the user of the open socket with these addresses. A listener's remote address is zero.
func (t *tcpTable) owner(local, remote netip.AddrPort) (int, error) {
	q := query{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, ID: socketID{Interface: loopbackInterface, Cookie: anyCookie}}
	if local.Addr().Unmap().Is4() { // this also finds an IPv6 socket with a mapped address
		q.Family = unix.AF_INET
	}
	copy(q.ID.Local[:], local.Addr().Unmap().AsSlice())
	copy(q.ID.Remote[:], remote.Addr().Unmap().AsSlice())
	binary.BigEndian.PutUint16(q.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(q.ID.RemotePort[:], remote.Port())
	found, err := t.ask(q)
	switch {
	case errors.Is(err, unix.ENOENT):
		return 0, errGone
	case err != nil:
		return 0, os.NewSyscallError("sock_diag", err)
	case found.Inode == 0: // no process holds it any more, and the kernel may then give uid 0
		return 0, errGone
	case found.ID.RemotePort != q.ID.RemotePort: // with no such connection, the kernel gives a listener on that port
		return 0, errGone
	}
	return int(found.UID), nil
}

// ask never blocks, because the kernel has queued its answer by the time that the query is sent.
func (t *tcpTable) ask(q query) (found socketInfo, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seq++
	q.Header = unix.NlMsghdr{Len: uint32(binary.Size(q)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST, Seq: t.seq}
	message, _ := binary.Append(nil, binary.NativeEndian, q) // a struct of fixed size always encodes
	if err := unix.Sendto(t.fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return found, err
	}
	answer, err := t.receive()
	if err != nil {
		return found, err
	}
	if answer.Header.Type == unix.NLMSG_ERROR {
		return found, unix.Errno(-int32(binary.NativeEndian.Uint32(answer.Data)))
	}
	_, err = binary.Decode(answer.Data, binary.NativeEndian, &found)
	return found, err
}

// receive returns the kernel's answer to the last query, and passes over anything else.
func (t *tcpTable) receive() (syscall.NetlinkMessage, error) {
	for buffer := make([]byte, 1024); ; {
		n, from, err := unix.Recvfrom(t.fd, buffer, unix.MSG_DONTWAIT)
		if err != nil {
			return syscall.NetlinkMessage{}, err
		}
		messages, _ := syscall.ParseNetlinkMessage(buffer[:n])
		if sender, _ := from.(*unix.SockaddrNetlink); sender != nil && sender.Pid == 0 && len(messages) > 0 && messages[0].Header.Seq == t.seq {
			return messages[0], nil
		}
	}
}
