package local

import (
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

func listen(name string) (*net.UnixListener, error) {
	return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
}

// shareHost maps a new memfd. Its size is sealed: if a client could shrink it, the server's next write would raise SIGBUS.
// No page is touched here, so the kernel charges the memory to a client that touches it first.
func shareHost(size int) (device.Span, *os.File, error) {
	fd, err := unix.MemfdCreate("replayring", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return device.Span{}, nil, fault.OutOfSpace.Errorf("cannot share %d bytes: memfd_create: %w", size, err)
	}
	file := os.NewFile(uintptr(fd), "slot")
	if err = file.Truncate(int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	var data []byte
	if err == nil {
		data, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return device.Span{}, nil, fault.OutOfSpace.Errorf("cannot share %d bytes: %w", size, errors.Join(err, file.Close()))
	}
	return device.HostSpan(data), file, nil
}

func unshareHost(span device.Span) {
	if err := unix.Munmap(span.Host); err != nil {
		panic("local: unmapping a shared buffer: " + err.Error())
	}
}
