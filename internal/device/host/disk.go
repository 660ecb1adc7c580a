package host

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// DiskOptions say where a disk device keeps its files.
type DiskOptions struct {
	// Dir returns the directory, which is made if it is missing. It is first called when a file is needed.
	Dir func() (string, error)
	// Limit bounds the files together. If it is 0 they may take 80% of the room that the file system would have without them.
	Limit int64
}

// disk is host memory that the system pages to and from files. Its spans are host spans, which any host stream can use.
// Only Gather, Scatter and Match survive an I/O error, and only as a ring should a span be given to them.
type disk struct {
	*host   // gives the streams, and counts the files of a file system that is itself in memory
	options DiskOptions
	failure atomic.Pointer[error]

	reserving sync.Mutex // guards taken, and lets each reservation see the room that the one before has left
	taken     int64
}

// NewDisk returns a device that reserves each span as a file with no name, which goes when the span is freed
// or the process ends. memory must come from New.
func NewDisk(memory device.Device, options DiskOptions) device.Device {
	return &disk{host: memory.(*host), options: options}
}

func (d *disk) Name() string { return device.Disk }

func (d *disk) Err() error {
	if err := d.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (d *disk) Reserve(size int) (device.Span, error) {
	if size == 0 {
		return device.Span{}, nil
	}
	dir, err := d.options.Dir()
	if err != nil {
		return device.Span{}, unusable(err)
	}
	handle, err := createIn(dir)
	if err != nil {
		return device.Span{}, err
	}
	f := &file{disk: d, dir: dir, handle: handle}
	if err := d.fill(f, size); err != nil {
		_ = handle.Close() // nothing in it is needed
		return device.Span{}, err
	}
	register(f)
	return device.HostSpan(f.data), nil
}

// CheckScratch returns an error unless a disk device could make its files in a directory.
func CheckScratch(dir string) error {
	handle, err := createIn(dir)
	if err != nil {
		return err
	}
	return handle.Close()
}

func createIn(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, unusable(err)
	}
	handle, err := createNameless(dir)
	if err != nil {
		return nil, unusable(err)
	}
	return handle, nil
}

func unusable(cause error) error {
	return fault.OutOfSpace.Errorf("cannot make a file in the scratch directory (--scratch-dir): %w", cause)
}

// fill gives an empty file all its blocks, and maps it.
func (d *disk) fill(f *file, size int) (err error) {
	d.reserving.Lock()
	defer d.reserving.Unlock()
	free, inMemory, err := describeFileSystem(f.dir)
	if err != nil {
		return unusable(err)
	}
	if err := d.checkRoom(f.dir, int64(size), free); err != nil {
		return err
	}
	if f.inMemory = inMemory; inMemory {
		if err := d.charge(int64(size)); err != nil {
			return fmt.Errorf("the scratch directory %s is itself in memory, so put --scratch-dir on a disk: it %w", f.dir, err)
		}
	}
	if err = allocate(f.handle, int64(size)); errors.Is(err, errors.ErrUnsupported) {
		err = writeZeros(f.handle, size)
	}
	if err == nil {
		f.data, err = mapFile(f.handle, size)
	}
	if err != nil {
		if inMemory {
			d.refund(int64(size))
		}
		return fault.OutOfSpace.Errorf("cannot reserve %s in %s (--scratch-dir): %w", readable(int64(size)), f.dir, err)
	}
	d.taken += int64(size)
	return nil
}

// checkRoom refuses beforehand, since an allocation that fails takes all the room for a moment, which a log may need.
func (d *disk) checkRoom(dir string, size, free int64) error {
	limit, what := d.options.Limit, "--scratch-limit"
	if limit == 0 {
		limit, what = (free+d.taken)/10*8, "--scratch-limit, by default 80% of the room there"
	}
	if size <= min(free, limit-d.taken) {
		return nil
	}
	return fault.OutOfSpace.Errorf("needs %s on disk, but %s (--scratch-dir) has %s free, the limit is %s (%s), and %s of that is in use",
		readable(size), dir, readable(free), readable(limit), what, readable(d.taken))
}

// writeZeros allocates a file where the file system has no call for that.
func writeZeros(handle *os.File, size int) error {
	zeros := make([]byte, 1<<20)
	for at := 0; at < size; at += len(zeros) {
		if _, err := handle.WriteAt(zeros[:min(len(zeros), size-at)], int64(at)); err != nil {
			return err
		}
	}
	return handle.Sync() // a network's file system may report a lack of room only now
}

func (d *disk) Free(span device.Span) {
	if span.Size == 0 {
		return
	}
	f := fileAt(uintptr(span.Start()))
	if f == nil || f.disk != d || len(f.data) != span.Size {
		panic("host: freed a span that is not reserved")
	}
	unregister(f)
	d.reserving.Lock()
	defer d.reserving.Unlock()
	if err := unmapFile(f.data); err != nil {
		panic(fmt.Sprintf("host: unmapping our own file: %v", err))
	}
	_ = f.handle.Close() // nothing in it is needed
	if d.taken -= int64(span.Size); f.inMemory {
		d.refund(int64(span.Size))
	}
}

// Close has nothing to release, but reports spans that were never freed.
func (d *disk) Close() error {
	d.reserving.Lock()
	defer d.reserving.Unlock()
	if d.taken > 0 {
		return fmt.Errorf("disk device closed with %s still reserved", readable(d.taken))
	}
	return nil
}
