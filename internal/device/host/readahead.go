package host

import (
	"cmp"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/device"
)

// A copy from a file waits for one page after another. So where pages are not cached, all of a batch's are asked for first.
// That takes a system call for each row, which is many times the cost of copying a small one that is cached.

const (
	// coldReads is how many gathers are read ahead after one that was seen to lack a page. If as few as one row in
	// twenty is not cached, nearly all gathers are.
	coldReads = 64
	// A look at the cache would add a fifth to a gather of less than smallBytes. While none is cold, one in smallPerLook looks.
	smallBytes, smallPerLook = 128 << 10, 8
	// mostExtents bounds the memory of a stream's list.
	mostExtents = 4096
	// requestBytes is the most to ask for at once. Linux cuts a request down to the device's read-ahead, which is rarely less.
	requestBytes = 128 << 10
)

var pageSize = os.Getpagesize()

// extent is some whole pages of a file, as offsets. The last page may be short.
type extent struct{ from, to int }

// extentOf returns the pages of a column's value in a slot. They are none if it is not in the file.
func (f *file) extentOf(c *device.Column, slot int32) extent {
	at := uintptr(start(c.Ring.Host)) + uintptr(int(slot)*c.Stride)
	if slot < 0 || c.Width <= 0 || !f.holds(at) {
		return extent{}
	}
	from := int(at - f.start())
	return extent{from &^ (pageSize - 1), min((from+c.Width+pageSize-1)&^(pageSize-1), len(f.data))}
}

// absorb grows e to hold another extent, and reports whether it could, which takes that they touch.
func (e *extent) absorb(other extent) bool {
	if other.from > e.to || other.to < e.from {
		return false
	}
	e.from, e.to = min(e.from, other.from), max(e.to, other.to)
	return true
}

// lacks reports whether the cache lacks the end of a column's value in its i-th slot.
func (f *file) lacks(c *device.Column, i int) bool {
	e := f.extentOf(c, c.Slots[i])
	return e.to > 0 && !isCached(f.data[(e.to-1)&^(pageSize-1):e.to])
}

// isCold reports whether a gather should be read ahead. It looks at one value, and remembers what earlier gathers saw.
func (f *file) isCold(columns []device.Column) bool {
	bytes := 0
	for i := range columns {
		bytes += columns[i].Batch.Size
	}
	if bytes < smallBytes && f.coldReads.Load() <= 0 && rand.IntN(smallPerLook) > 0 {
		return false
	}
	// The widest column is the likeliest to be out of the cache, so it is looked at half of the time.
	c := &columns[rand.IntN(len(columns))]
	for i, widest := 0, rand.IntN(2) == 0; widest && i < len(columns); i++ {
		if columns[i].Width > c.Width {
			c = &columns[i]
		}
	}
	if len(c.Slots) > 0 && f.lacks(c, rand.IntN(len(c.Slots))) {
		f.coldReads.Store(coldReads)
		return true
	}
	return f.coldReads.Load() > 0 && f.coldReads.Add(-1) >= 0
}

// isColdToWrite reports whether a scatter should be read ahead, since a page is read before it is written.
// An append's first page is often the last of the append before it, so it looks at the last slots.
func (f *file) isColdToWrite(columns []device.Column) bool {
	for i := range columns {
		c := &columns[i]
		startsGroup := i == 0 || !sameSlice(c.Slots, columns[i-1].Slots)
		if len(c.Slots) > 0 && (startsGroup || c.Width >= pageSize) && f.lacks(c, len(c.Slots)-1) {
			return true
		}
	}
	return false
}

// readAhead asks for every page of the columns' slots, and waits for none.
func (s *stream) readAhead(f *file, columns []device.Column) {
	for len(columns) > 0 {
		slots, n := columns[0].Slots, 1
		for n < len(columns) && sameSlice(columns[n].Slots, slots) {
			n++
		}
		for _, slot := range slots {
			for i := range n {
				s.want(f, f.extentOf(&columns[i], slot))
			}
		}
		columns = columns[n:]
	}
	s.request(f)
}

func (s *stream) want(f *file, e extent) {
	if n := len(s.extents); e.to == 0 || n > 0 && s.extents[n-1].absorb(e) {
		return
	}
	if s.extents = append(s.extents, e); len(s.extents) == mostExtents {
		s.request(f)
	}
}

// request asks for the listed extents, in the order of the file and joined where they touch, and empties the list.
func (s *stream) request(f *file) {
	slices.SortFunc(s.extents, func(a, b extent) int { return cmp.Compare(a.from, b.from) })
	for i := 0; i < len(s.extents); {
		e := s.extents[i]
		for i++; i < len(s.extents) && e.absorb(s.extents[i]); {
			i++
		}
		for part := range slices.Chunk(f.data[e.from:e.to], requestBytes) {
			startReading(part)
		}
	}
	s.extents = s.extents[:0]
}
