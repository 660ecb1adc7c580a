// Package elem reads and writes the elements of raw tensor memory, which is little-endian
// like every platform that the server is built for.
package elem

import "unsafe"

// View returns data as a slice of T, sharing its memory. T must hold no pointers,
// and data must be aligned for it.
func View[T any](data []byte) []T {
	var zero T
	if len(data) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&data[0])), len(data)/int(unsafe.Sizeof(zero)))
}

// Bytes is the inverse of View.
func Bytes[T any](values []T) []byte {
	if len(values) == 0 {
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(values[0])))
}

// Size returns the bytes in one T.
func Size[T any]() int {
	var zero T
	return int(unsafe.Sizeof(zero))
}

// Make returns size zero bytes that are aligned for every dtype.
func Make(size int) []byte {
	return Bytes(make([]uint64, (size+7)/8))[:size]
}

// Aligned reports whether data starts at a multiple of size.
func Aligned(data []byte, size int) bool {
	return uintptr(unsafe.Pointer(unsafe.SliceData(data)))%uintptr(size) == 0
}

// Repeat fills dst with copies of element, which must not be empty.
func Repeat(dst, element []byte) {
	for done := copy(dst, element); done < len(dst); {
		done += copy(dst[done:], dst[:done])
	}
}
