package host

import (
	"unsafe"

	"github.com/replayring/replayring/internal/device"
)

const (
	// Rows are moved in blocks, a column at a time, while the next block is prefetched.
	blockRows  = 16
	blockBytes = 8 << 10
	// prefetchBytes of a wide row are enough to start the processor's own prefetcher.
	prefetchBytes = 512

	// A group of largeBytes or more does not fit a core's cache, and is worth a second thread.
	// The two threads then share it in pieces of pieceBytes.
	largeBytes = 1 << 20
	pieceBytes = 64 << 10
)

func (s *stream) Gather(columns []device.Column) error {
	s.group.moveAll(columns, false)
	return nil
}

func (s *stream) Scatter(columns []device.Column) error {
	s.group.moveAll(columns, true)
	return nil
}

// group is consecutive columns with the same slots. They are usually fields of one row, and share cache lines.
type group struct {
	columns   []device.Column
	slots     []int32
	scatter   bool
	holes     bool // whether any slot is -1
	width     int  // of all the columns
	pieceRows int
	splitter  splitter
}

func (g *group) moveAll(columns []device.Column, scatter bool) {
	g.scatter = scatter
	for len(columns) > 0 {
		g.take(columns)
		columns = columns[len(g.columns):]
		if rows := len(g.slots); rows > 1 && rows*g.width >= largeBytes {
			g.pieceRows = 1 + pieceBytes/g.width
			g.splitter.share((rows + g.pieceRows - 1) / g.pieceRows)
		} else if g.width > 0 {
			g.move(0, rows)
		}
	}
	g.columns, g.slots = nil, nil
}

// take makes g the first group of columns. The copies use unchecked pointers, so these are their only bounds checks.
func (g *group) take(columns []device.Column) {
	slots := columns[0].Slots
	lowest, highest := int32(0), int32(-1)
	for _, slot := range slots {
		lowest, highest = min(lowest, slot), max(highest, slot)
	}
	n, width := 0, 0
	for ; n < len(columns) && sameSlice(columns[n].Slots, slots); n++ {
		c := &columns[n]
		if c.Width < 0 || c.Stride < 0 || len(slots)*c.Width > len(c.Batch.Host) {
			panic("host: a column is larger than its batch")
		}
		if highest >= 0 && c.Width > 0 && int(highest)*c.Stride+c.Width > len(c.Ring.Host) {
			panic("host: a slot is outside its ring")
		}
		width += c.Width
	}
	g.columns, g.slots, g.holes, g.width = columns[:n], slots, lowest < 0, width
}

func sameSlice(a, b []int32) bool {
	return len(a) == len(b) && unsafe.SliceData(a) == unsafe.SliceData(b)
}

func (g *group) movePiece(piece int) {
	g.move(piece*g.pieceRows, min(len(g.slots), (piece+1)*g.pieceRows))
}

// move copies the rows numbered from up to, but not including, to.
func (g *group) move(from, to int) {
	rows := blockRows
	if g.width > blockBytes/blockRows {
		rows = 1 + blockBytes/g.width
	}
	if to-from > 2 {
		g.prefetch(g.slots[from:min(to, from+rows)])
	}
	cold := len(g.slots)*g.width >= largeBytes
	for ; from < to; from += rows {
		end := min(to, from+rows)
		if end < to {
			g.prefetch(g.slots[end:min(to, end+rows)])
		}
		for i := range g.columns {
			if c := &g.columns[i]; c.Width > 0 {
				copyRows(c, from, g.slots[from:end], g.scatter, cold)
			}
		}
		if g.holes && !g.scatter {
			g.clearHoles(from, end)
		}
	}
}

// prefetch starts loading these slots of the ring into the cache. Adjacent columns are prefetched as one range.
func (g *group) prefetch(slots []int32) {
	for i := 0; i < len(g.columns); {
		ring, stride, width := start(g.columns[i].Ring.Host), g.columns[i].Stride, g.columns[i].Width
		for i++; i < len(g.columns); i++ {
			next := &g.columns[i]
			if next.Stride != stride || uintptr(start(next.Ring.Host)) != uintptr(ring)+uintptr(width) {
				break
			}
			width += next.Width
		}
		if width > 0 {
			prefetchRows(ring, stride, min(width, prefetchBytes), slots)
		}
	}
}

func (g *group) clearHoles(from, to int) {
	for row := from; row < to; row++ {
		if g.slots[row] >= 0 {
			continue
		}
		for i := range g.columns {
			c := &g.columns[i]
			clear(c.Batch.Host[row*c.Width:][:c.Width])
		}
	}
}
