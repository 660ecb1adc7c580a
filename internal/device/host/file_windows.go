package host

import (
	"crypto/rand"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/windows"
)

// createNameless makes a file that nobody else can open, and that the system deletes when it is closed,
// however the process ends. It does have a name until then.
func createNameless(dir string) (*os.File, error) {
	path := filepath.Join(dir, "replayring-"+rand.Text()+".scratch")
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	const flags = windows.FILE_ATTRIBUTE_TEMPORARY | windows.FILE_FLAG_DELETE_ON_CLOSE | windows.FILE_FLAG_RANDOM_ACCESS
	handle, err := windows.CreateFile(name, windows.GENERIC_READ|windows.GENERIC_WRITE, 0, nil, windows.CREATE_NEW, flags, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "create", Path: path, Err: err}
	}
	return os.NewFile(uintptr(handle), path), nil
}

func describeFileSystem(dir string) (free int64, inMemory bool, err error) {
	var available uint64
	name, err := windows.UTF16PtrFromString(dir)
	if err == nil {
		err = windows.GetDiskFreeSpaceEx(name, &available, nil, nil)
	}
	return int64(available), false, err
}

// allocate only sets the length, which takes the blocks of a file that is not sparse.
func allocate(handle *os.File, size int64) error { return handle.Truncate(size) }

func mapFile(handle *os.File, size int) ([]byte, error) {
	mapping, err := windows.CreateFileMapping(windows.Handle(handle.Fd()), nil, windows.PAGE_READWRITE, 0, 0, nil)
	if err != nil {
		return nil, err
	}
	address, err := windows.MapViewOfFile(mapping, windows.FILE_MAP_WRITE, 0, 0, uintptr(size))
	_ = windows.CloseHandle(mapping) // the view keeps it
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size), nil
}

func unmapFile(data []byte) error { return windows.UnmapViewOfFile(uintptr(start(data))) }

var prefetchVirtualMemory = windows.NewLazySystemDLL("kernel32.dll").NewProc("PrefetchVirtualMemory")

// startReading begins to read the pages that are not cached. If it fails, they are read when they are used.
func startReading(pages []byte) {
	entry := [2]uintptr{uintptr(start(pages)), uintptr(len(pages))} // a WIN32_MEMORY_RANGE_ENTRY
	_, _, _ = prefetchVirtualMemory.Call(uintptr(windows.CurrentProcess()), 1, uintptr(unsafe.Pointer(&entry)), 0)
}

// isCached cannot tell here, so every batch is read ahead.
func isCached([]byte) bool { return false }

// writeBackError cannot tell here.
func writeBackError(*os.File, int) error { return nil }
