//go:build linux || darwin

package host

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// createUnlinked makes a file that only this user can open, and takes its name away while it is still empty.
func createUnlinked(dir string) (*os.File, error) {
	handle, err := os.CreateTemp(dir, "replayring-*.scratch")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(handle.Name()); err != nil {
		return nil, errors.Join(err, handle.Close())
	}
	return handle, nil
}

func mapFile(handle *os.File, size int) ([]byte, error) {
	data, err := unix.Mmap(int(handle.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err == nil {
		_ = unix.Madvise(data, unix.MADV_RANDOM) // or each page that is missed brings many neighbours. It is only advice
	}
	return data, err
}

func unmapFile(data []byte) error { return unix.Munmap(data) }

// startReading begins to read the pages that are not cached. If it fails, they are read when they are used.
func startReading(pages []byte) { _ = unix.Madvise(pages, unix.MADV_WILLNEED) }
