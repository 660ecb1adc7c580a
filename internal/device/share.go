package device

import "os"

// Sharer is a GPU whose memory another process can map. A failure to share is not a fault of the device.
type Sharer interface {
	Device
	// Sharing returns the GPU's UUID in hexadecimal, and the granule: the size of shared memory must be a multiple of it.
	Sharing() (uuid string, granule int, err error)
	// Share makes a separate allocation, and returns it with the file by which another process maps it.
	// It is zeroed, except for a copy of pattern at each end. It does not count against the device's limit.
	Share(size int, pattern []byte) (Span, *os.File, error)
	// Unshare ends this process's use of a span from Share. The memory lasts while another process has it.
	Unshare(Span)
}
