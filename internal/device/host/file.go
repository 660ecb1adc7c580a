package host

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/internal/device"
)

// file is one reservation of a disk device.
type file struct {
	disk     *disk
	dir      string
	handle   *os.File
	data     []byte // all of it, mapped
	inMemory bool   // its file system is, so it counts against the host's limit

	coldReads atomic.Int32 // see isCold
}

// files lists the process's files by address, since a host span does not say what is behind it.
// The list is replaced, never changed, and is nil while there are none.
var (
	files         atomic.Pointer[[]*file]
	changingFiles sync.Mutex
)

func register(f *file) {
	changeFiles(func(list []*file) []*file { return slices.Insert(list, filesUpTo(list, f.start()), f) })
}

func unregister(f *file) {
	changeFiles(func(list []*file) []*file { return slices.DeleteFunc(list, func(g *file) bool { return g == f }) })
}

func changeFiles(change func([]*file) []*file) {
	changingFiles.Lock()
	defer changingFiles.Unlock()
	var list []*file
	if old := files.Load(); old != nil {
		list = slices.Clone(*old)
	}
	if list = change(list); len(list) == 0 {
		files.Store(nil)
	} else {
		files.Store(&list)
	}
}

// filesUpTo returns how many files start at an address or below it.
func filesUpTo(list []*file, address uintptr) int {
	return sort.Search(len(list), func(i int) bool { return list[i].start() > address })
}

// fileAt returns the file that is mapped at an address, or nil.
func fileAt(address uintptr) *file {
	if list := files.Load(); list != nil {
		if n := filesUpTo(*list, address); n > 0 && (*list)[n-1].holds(address) {
			return (*list)[n-1]
		}
	}
	return nil
}

// fileOf returns the file of the first ring that is in one, or nil.
func fileOf(columns []device.Column) *file {
	if files.Load() == nil {
		return nil
	}
	for i := range columns {
		if f := fileAt(uintptr(start(columns[i].Ring.Host))); f != nil {
			return f
		}
	}
	return nil
}

func (f *file) start() uintptr { return uintptr(start(f.data)) }

func (f *file) holds(address uintptr) bool { return address-f.start() < uintptr(len(f.data)) }

// fail gives the file's device its fault, unless it has one.
func (f *file) fail(cause error) {
	f.disk.failure.CompareAndSwap(nil, new(fmt.Errorf("the file of a table on disk, in %s, has failed: %w", f.dir, cause)))
}

var errPageFault = errors.New("the system could not read or write a page of it, as after an I/O error or on a full disk; see the system's log")

// guard does work that touches a file. The system reports a page that it cannot read or write by a signal,
// which guard turns into a fault of the device and of the stream.
func (s *stream) guard(f *file, work func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			if at, isFault := cause.(interface{ Addr() uintptr }); !isFault || !f.holds(at.Addr()) {
				panic(cause)
			}
			f.fail(errPageFault)
		}
		if err = f.disk.Err(); err != nil {
			s.failure = err
		}
	}()
	if f.disk.Err() != nil {
		return nil
	}
	work()
	// A page whose writing failed is dropped from the cache like any other, and would come back with its old bytes.
	if err := writeBackError(f.handle, len(f.data)); err != nil {
		f.fail(err)
	}
	return nil
}
