package host

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

func newDiskIn(dir string, memoryLimit int64) *disk {
	return NewDisk(New(memoryLimit), DiskOptions{Dir: func() (string, error) { return dir, nil }}).(*disk)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// reserveFile returns a file of a new disk device, and a stream.
func reserveFile(t *testing.T, size int) (*file, *stream) {
	d := newDiskIn(t.TempDir(), 0)
	span, err := d.Reserve(size)
	check(t, err)
	s, _ := d.Open()
	t.Cleanup(func() {
		s.Close()
		d.Free(span)
	})
	return fileAt(uintptr(span.Start())), s.(*stream)
}

func rowsOf(f *file, width int, slots ...int32) []device.Column {
	batch := device.HostSpan(make([]byte, width*len(slots)))
	return []device.Column{{Ring: device.HostSpan(f.data), Stride: width, Width: width, Slots: slots, Batch: batch}}
}

// extentsOf is rowsOf with an extent of single bytes for each row.
func extentsOf(f *file, width int, slots ...int32) []device.Column {
	c := device.Column{Ring: device.HostSpan(f.data), Stride: 1, Width: 1, Batch: device.HostSpan(make([]byte, width*len(slots)))}
	for _, slot := range slots {
		c.Extents = append(c.Extents, device.Extent{Slot: max(-1, slot*int32(width)), Count: int32(width)})
	}
	c.Extents = append(c.Extents, device.Extent{})
	return []device.Column{c}
}

func TestAFileIsPrivateNamelessAndAllocatedWhole(t *testing.T) {
	const size = 8<<20 + 1
	f, _ := reserveFile(t, size)
	unlinked, err := createUnlinked(f.dir) // as on a file system with neither O_TMPFILE nor fallocate
	check(t, err)
	defer unlinked.Close()
	check(t, writeZeros(unlinked, size))
	for _, handle := range []*os.File{f.handle, unlinked} {
		info, err := handle.Stat()
		check(t, err)
		if stat := info.Sys().(*syscall.Stat_t); info.Mode() != 0o600 || stat.Nlink != 0 || stat.Size != size || 512*stat.Blocks < size {
			t.Errorf("the file has the mode %v, %d names, %d bytes and %d blocks", info.Mode(), stat.Nlink, stat.Size, stat.Blocks)
		}
	}
}

func TestByDefaultAFifthOfTheRoomIsLeft(t *testing.T) {
	d := newDiskIn("", 0)
	d.taken = 300
	if err := d.checkRoom("dir", 500, 700); err != nil {
		t.Error(err)
	}
	if err := d.checkRoom("dir", 501, 700); !errors.Is(err, fault.OutOfSpace) || !strings.Contains(err.Error(), "--scratch-limit") {
		t.Errorf("got %v, want out_of_space that names the flag", err)
	}
}

func TestFilesInMemoryCountAgainstItsLimit(t *testing.T) {
	if _, inMemory, err := describeFileSystem("/dev/shm"); err != nil || !inMemory {
		t.Skip("/dev/shm is no tmpfs")
	}
	d := newDiskIn("/dev/shm", 1<<20)
	for range 2 {
		span, err := d.Reserve(1 << 20)
		check(t, err)
		if _, err := d.Reserve(1); !errors.Is(err, fault.OutOfSpace) || !strings.Contains(err.Error(), "itself in memory") {
			t.Errorf("got %v, want out_of_space with the reason", err)
		}
		d.Free(span)
	}
}

// The system reports a page beyond a file's end just as one that it could not read.
func TestALostPageIsAFaultOfTheDevice(t *testing.T) {
	many := make([]int32, 1024) // enough for the work to be shared by the cores
	for i := range many {
		many[i] = int32(i)
	}
	for name, use := range map[string]func(*file, *stream) error{
		"small gather":       func(f *file, s *stream) error { return s.Gather(rowsOf(f, 8, 1, 2)) },
		"large gather":       func(f *file, s *stream) error { return s.Gather(rowsOf(f, 8192, many...)) },
		"small scatter":      func(f *file, s *stream) error { return s.Scatter(rowsOf(f, 8, 1)) },
		"large scatter":      func(f *file, s *stream) error { return s.Scatter(rowsOf(f, 8192, many...)) },
		"gather of extents":  func(f *file, s *stream) error { return s.Gather(extentsOf(f, 8192, many...)) },
		"scatter of extents": func(f *file, s *stream) error { return s.Scatter(extentsOf(f, 8, 1)) },
		"stacks": func(f *file, s *stream) error {
			return s.Gather(slices.Concat(rowsOf(f, 4096, many[:400]...), rowsOf(f, 4096, many[1:401]...)))
		},
		"match": func(f *file, s *stream) error {
			stacks := []device.Span{device.HostSpan(make([]byte, 64))}
			frames := device.Frames{Width: 64, Depth: 1, Ring: device.HostSpan(f.data), Stacks: stacks, Stored: []int32{0}, Previous: []int32{0}}
			return s.Match(frames, make([]int16, 1))
		},
	} {
		f, s := reserveFile(t, 8<<20)
		check(t, f.handle.Truncate(0))
		if err := use(f, s); !errors.Is(err, errPageFault) || !errors.Is(s.Wait(), errPageFault) || !errors.Is(f.disk.Err(), errPageFault) {
			t.Errorf("%s: got %v, then %v from Wait and %v from the device", name, err, s.Wait(), f.disk.Err())
		}
		check(t, f.handle.Truncate(8<<20))
		if s.Gather(rowsOf(f, 8, 1)) == nil {
			t.Errorf("%s: the device has recovered", name)
		}
	}
}

func TestAColdBatchIsAskedForWholeAndNothingElseIs(t *testing.T) {
	t.Run("slots", func(t *testing.T) { checkReadAhead(t, rowsOf) })
	t.Run("extents", func(t *testing.T) { checkReadAhead(t, extentsOf) })
}

func checkReadAhead(t *testing.T, columnsOf func(f *file, width int, slots ...int32) []device.Column) {
	const rows, pages = 64, 2 * requestBytes / 4096 // of a row
	width := pages * pageSize
	f, s := reserveFile(t, rows*width)
	for i := range f.data {
		f.data[i] = byte(i / width)
	}
	cachedRows := func() (whole []int32, total int) {
		for row := range rows {
			before := total
			for page := range slices.Chunk(f.data[row*width:][:width], pageSize) {
				if isCached(page) {
					total++
				}
			}
			if total-before == pages {
				whole = append(whole, int32(row))
			}
		}
		return whole, total
	}
	columns := columnsOf(f, width, 40, 7, -1, 8, 63)
	if f.isCold(columns) || f.isColdToWrite(columns) {
		t.Error("rows that were just written are cold")
	}
	check(t, errors.Join(f.handle.Sync(), unix.Madvise(f.data, unix.MADV_DONTNEED), unix.Fadvise(int(f.handle.Fd()), 0, 0, unix.FADV_DONTNEED)))
	if _, total := cachedRows(); total > 0 {
		t.Skip("this file system keeps its pages")
	}
	if !f.isCold(columnsOf(f, width, 3)) || !f.isCold(columnsOf(f, width)) || !f.isColdToWrite(columns) {
		t.Error("dropped rows are not cold, or the next gather has forgotten that")
	}

	s.readAhead(f, columns)
	want := []int32{7, 8, 40, 63}
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		if whole, total := cachedRows(); slices.Equal(whole, want) && total == len(want)*pages {
			break
		} else if time.Since(began) > time.Minute {
			t.Fatalf("the cache has the rows %v and %d pages, want just the rows %v", whole, total, want)
		}
	}
	check(t, s.Gather(columns))
	for i, value := range []byte{40, 7, 0, 8, 63} {
		if !bytes.Equal(columns[0].Batch.Host[i*width:][:width], bytes.Repeat([]byte{value}, width)) {
			t.Errorf("row %d of the batch is not all %d", i, value)
		}
	}
}
