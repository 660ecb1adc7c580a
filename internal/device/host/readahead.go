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
	// mostRanges bounds the memory of a stream's list.
	mostRanges = 4096
	// requestBytes is the most to ask for at once. Linux cuts a request down to the device's read-ahead, which is rarely less.
	requestBytes = 128 << 10
)

var pageSize = os.Getpagesize()

// pageRange is some whole pages of a file, as offsets. The last page may be short.
type pageRange struct{ from, to int }

// piecesOf returns how many slots or extents a column has.
func piecesOf(c *device.Column) int { return len(c.Slots) + len(c.Extents) }

// pagesOf returns the pages of a column's i-th slot or extent. They are none if it is not in the file.
func (f *file) pagesOf(c *device.Column, i int) pageRange {
	e := device.Extent{Count: 1}
	if c.Extents != nil {
		e = c.Extents[i]
	} else {
		e.Slot = c.Slots[i]
	}
	at, size := uintptr(start(c.Ring.Host))+uintptr(int(e.Slot)*c.Stride), int(e.Count)*c.Width
	if e.Slot < 0 || size <= 0 || !f.holds(at) {
		return pageRange{}
	}
	from := int(at - f.start())
	return pageRange{from &^ (pageSize - 1), min((from+size+pageSize-1)&^(pageSize-1), len(f.data))}
}

// absorb grows e to hold another range, and reports whether it could, which takes that they touch.
func (e *pageRange) absorb(other pageRange) bool {
	if other.from > e.to || other.to < e.from {
		return false
	}
	e.from, e.to = min(e.from, other.from), max(e.to, other.to)
	return true
}

// lacks reports whether the cache lacks the end of a column's i-th slot or extent.
// An extent with no pages, as an empty string has, tells nothing, so the one before it stands in.
func (f *file) lacks(c *device.Column, i int) bool {
	e := f.pagesOf(c, i)
	for ; e.to == 0 && i > 0 && c.Extents != nil; i-- {
		e = f.pagesOf(c, i-1)
	}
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
		if bytesPerPiece(&columns[i]) > bytesPerPiece(c) {
			c = &columns[i]
		}
	}
	if n := piecesOf(c); n > 0 && f.lacks(c, rand.IntN(n)) {
		f.coldReads.Store(coldReads)
		return true
	}
	return f.coldReads.Load() > 0 && f.coldReads.Add(-1) >= 0
}

// bytesPerPiece returns the size of a column's value in a slot, or its mean size in an extent.
func bytesPerPiece(c *device.Column) int {
	if len(c.Extents) > 0 {
		return c.Batch.Size / len(c.Extents)
	}
	return c.Width
}

// isColdToWrite reports whether a scatter should be read ahead, since a page is read before it is written.
// An append's first page is often the last of the append before it, so it looks at the last slots.
func (f *file) isColdToWrite(columns []device.Column) bool {
	for i := range columns {
		c := &columns[i]
		hasOwnPages := i == 0 || !sameSlice(c.Slots, columns[i-1].Slots) || c.Extents != nil || c.Width >= pageSize
		if last := piecesOf(c) - 1; last >= 0 && hasOwnPages && f.lacks(c, last) {
			return true
		}
	}
	return false
}

// readAhead asks for every page of the columns' slots, and waits for none.
func (s *stream) readAhead(f *file, columns []device.Column) {
	for len(columns) > 0 {
		n := 1 // columns that share pages, as the fields of a row do
		for n < len(columns) && columns[0].Extents == nil && sameSlots(&columns[n], &columns[0]) {
			n++
		}
		for piece := range piecesOf(&columns[0]) {
			for i := range n {
				s.want(f, f.pagesOf(&columns[i], piece))
			}
		}
		columns = columns[n:]
	}
	s.request(f)
}

func (s *stream) want(f *file, e pageRange) {
	if n := len(s.wanted); e.to == 0 || n > 0 && s.wanted[n-1].absorb(e) {
		return
	}
	if s.wanted = append(s.wanted, e); len(s.wanted) == mostRanges {
		s.request(f)
	}
}

// request asks for the listed ranges, in the order of the file and joined where they touch, and empties the list.
func (s *stream) request(f *file) {
	slices.SortFunc(s.wanted, func(a, b pageRange) int { return cmp.Compare(a.from, b.from) })
	for i := 0; i < len(s.wanted); {
		e := s.wanted[i]
		for i++; i < len(s.wanted) && e.absorb(s.wanted[i]); {
			i++
		}
		for part := range slices.Chunk(f.data[e.from:e.to], requestBytes) {
			startReading(part)
		}
	}
	s.wanted = s.wanted[:0]
}
