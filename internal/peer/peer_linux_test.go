package peer_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/replayring/replayring/internal/peer"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(t testing.TB) *peer.Identifier {
	id := peer.Open()
	t.Cleanup(id.Close)
	return id
}

func listen(t testing.TB, network, address string) net.Listener {
	l := must(net.Listen(network, address))
	t.Cleanup(func() { l.Close() })
	return l
}

func connect(t testing.TB, l net.Listener) (client, accepted net.Conn) {
	return connectBy(t, new(net.Dialer), l)
}

func connectBy(t testing.TB, dialer *net.Dialer, l net.Listener) (client, accepted net.Conn) {
	client, accepted = must(dialer.Dial(l.Addr().Network(), l.Addr().String())), must(l.Accept())
	t.Cleanup(func() {
		client.Close()
		accepted.Close()
	})
	return client, accepted
}

func wantOwn(t testing.TB, id *peer.Identifier, conn net.Conn) {
	t.Helper()
	if uid, err := id.User(conn); err != nil || uid != os.Geteuid() {
		t.Fatalf("%s: got uid %d and %v, want %d", conn.LocalAddr(), uid, err, os.Geteuid())
	}
}

func TestTheUserOfAnOpenConnectionIsFound(t *testing.T) {
	id := open(t)
	listeners := []net.Listener{listen(t, "tcp", "127.0.0.1:0"), listen(t, "tcp", "127.0.0.2:0"), listen(t, "unix", filepath.Join(t.TempDir(), "s"))}
	if six, err := net.Listen("tcp", "[::1]:0"); err == nil { // a container may have no IPv6
		defer six.Close()
		listeners = append(listeners, six)
	}
	for _, l := range listeners {
		if err := id.Probe(l.Addr()); err != nil {
			t.Fatalf("%s: %v", l.Addr(), err)
		}
		client, accepted := connect(t, l)
		wantOwn(t, id, accepted)
		_ = client.(interface{ CloseWrite() error }).CloseWrite()
		must(io.ReadAll(accepted))
		wantOwn(t, id, accepted)
	}
}

func TestAnIPv6SocketWithAMappedAddressIsFound(t *testing.T) {
	l := listen(t, "tcp", "127.0.0.1:0")
	fd := must(unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(fd)
	address := l.Addr().(*net.TCPAddr).AddrPort()
	if err := unix.Connect(fd, &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port())}); err != nil {
		t.Fatal(err)
	}
	accepted := must(l.Accept())
	defer accepted.Close()
	wantOwn(t, open(t), accepted)
}

func TestAPeerThatHasClosedItsSocketIsNobodyAndNotRoot(t *testing.T) {
	id, l := open(t), listen(t, "tcp", "127.0.0.1:0")
	// A port that is chosen by bind is this socket's alone. One that connect chooses may be another connection's too.
	alone := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	for _, reset := range []bool{false, true} {
		client, accepted := connectBy(t, &alone, l)
		if reset {
			_ = client.(*net.TCPConn).SetLinger(0)
		}
		client.Close()
		_, _ = io.ReadAll(accepted) // until the close has arrived
		if reset {
			listen(t, "tcp", client.LocalAddr().String()) // which the kernel offers in place of the connection
		}
		if uid, err := id.User(accepted); err == nil {
			t.Errorf("reset %t: got uid %d", reset, uid)
		}
	}
}

func TestOnlyTheOwnUserAndRootPass(t *testing.T) {
	for uid, want := range map[int]bool{0: true, os.Geteuid(): true, os.Geteuid() + 1: false} {
		if err := peer.Lookup(func(net.Conn) (int, error) { return uid, nil }).CheckOwn(nil); (err == nil) != want {
			t.Errorf("uid %d: got %v", uid, err)
		}
	}
	if peer.Lookup(func(net.Conn) (int, error) { return 0, errors.New("unknown") }).CheckOwn(nil) == nil {
		t.Error("a failed lookup passed")
	}
}

func BenchmarkUserAmongThousandsOfSockets(b *testing.B) {
	id, l := open(b), listen(b, "tcp", "127.0.0.1:0")
	var accepted net.Conn
	for range 4000 {
		_, accepted = connect(b, l)
	}
	for b.Loop() {
		wantOwn(b, id, accepted)
	}
}
