package host

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// noCopyOnWrite is FS_NOCOW_FL. Without it Btrfs needs a new block each time that a page is written.
const noCopyOnWrite = 0x00800000

// createNameless makes a file that the system deletes when it is closed, however the process ends.
func createNameless(dir string) (*os.File, error) {
	handle, err := os.OpenFile(dir, os.O_RDWR|os.O_EXCL|unix.O_TMPFILE, 0o600)
	if errors.Is(err, errors.ErrUnsupported) {
		handle, err = createUnlinked(dir)
	}
	if err != nil {
		return nil, err
	}
	if flags, err := unix.IoctlGetUint32(int(handle.Fd()), unix.FS_IOC_GETFLAGS); err == nil {
		_ = unix.IoctlSetPointerInt(int(handle.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyOnWrite)) // other file systems refuse it
	}
	return handle, nil
}

// describeFileSystem returns the bytes that this user may still take in a directory, and whether they are memory.
func describeFileSystem(dir string) (free int64, inMemory bool, err error) {
	var stat unix.Statfs_t
	err = unix.Statfs(dir, &stat)
	return int64(stat.Bavail) * stat.Frsize, stat.Type == unix.TMPFS_MAGIC || stat.Type == unix.RAMFS_MAGIC, err
}

func allocate(handle *os.File, size int64) error {
	for {
		if err := unix.Fallocate(int(handle.Fd()), 0, 0, size); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// isCached reports whether a page can be used with no wait for the disk.
func isCached(page []byte) bool {
	var state byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(start(page)), 1, uintptr(unsafe.Pointer(&state)))
	return errno == 0 && state&1 != 0
}

// writeBackError reports whether the system has failed to write any of a file's pages. It waits for the pages
// beyond the file's end, which are none, since every such wait reports the errors of the whole file.
func writeBackError(handle *os.File, size int) error {
	err := unix.SyncFileRange(int(handle.Fd()), int64(size)+1<<30, 1, unix.SYNC_FILE_RANGE_WAIT_BEFORE)
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return fmt.Errorf("the system could not write it: %w", err)
	}
	return nil
}
