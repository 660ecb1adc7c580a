package host

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

func mapPages(size int) ([]byte, error) {
	address, err := windows.VirtualAlloc(0, uintptr(size), windows.MEM_RESERVE|windows.MEM_COMMIT, windows.PAGE_READWRITE)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size), nil
}

// mapAddresses is mapPages, since Windows must commit a page before it can be used.
func mapAddresses(size int) ([]byte, error) { return mapPages(size) }

func unmapPages(mapping []byte) error {
	return windows.VirtualFree(uintptr(start(mapping)), 0, windows.MEM_RELEASE)
}
