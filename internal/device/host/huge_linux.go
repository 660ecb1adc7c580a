package host

import "golang.org/x/sys/unix"

// adviseHugePages asks for huge pages, with which random reads of data have far fewer TLB misses.
func adviseHugePages(data []byte) {
	_ = unix.Madvise(data, unix.MADV_HUGEPAGE) // fails on a kernel without them, where small pages still work
}
