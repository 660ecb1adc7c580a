package host

import (
	"os"

	"golang.org/x/sys/unix"
)

func createNameless(dir string) (*os.File, error) { return createUnlinked(dir) }

func describeFileSystem(dir string) (free int64, inMemory bool, err error) {
	var stat unix.Statfs_t
	err = unix.Statfs(dir, &stat)
	return int64(stat.Bavail) * int64(stat.Bsize), false, err
}

func allocate(handle *os.File, size int64) error {
	whole := unix.Fstore_t{Flags: unix.F_ALLOCATEALL, Posmode: unix.F_PEOFPOSMODE, Length: size}
	if err := unix.FcntlFstore(handle.Fd(), unix.F_PREALLOCATE, &whole); err != nil {
		return err
	}
	return handle.Truncate(size)
}

// isCached cannot tell here, so every batch is read ahead.
func isCached([]byte) bool { return false }

// writeBackError cannot tell here.
func writeBackError(*os.File, int) error { return nil }
