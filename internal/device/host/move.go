package host

import (
	"slices"
	"unsafe"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

const (
	// A field of wideBytes or more is copied alone. Narrower ones are copied together, since they share cache lines.
	wideBytes = 4096
	// shareBytes take long enough to be worth a core. Each row counts a cache line more, for finding it.
	shareBytes = 512 << 10
	// A group of coldBytes or more does not fit a core's own cache.
	coldBytes = 1 << 20
	// A batch of uncachedBytes or more, with those prefetched beside it, would not stay in the shared cache either.
	uncachedBytes = 4 << 20
)

func (s *stream) Gather(columns []device.Column) error {
	if f := fileOf(columns); f != nil {
		if f.isCold(columns) {
			s.readAhead(f, columns)
		}
		return s.guard(f, func() { s.group.moveAll(columns, false) })
	}
	s.group.moveAll(columns, false)
	return nil
}

func (s *stream) Scatter(columns []device.Column) error {
	if f := fileOf(columns); f != nil {
		if f.isColdToWrite(columns) {
			s.readAhead(f, columns)
		}
		return s.guard(f, func() { s.scatter(columns) })
	}
	s.scatter(columns)
	return nil
}

func (s *stream) scatter(columns []device.Column) {
	s.group.moveAll(columns, true)
	for i := range columns {
		if columns[i].Bools {
			normalizeBools(&columns[i])
		}
	}
}

// normalizeBools turns each byte that is not 0 into 1, in a column's slots.
func normalizeBools(c *device.Column) {
	normalize := func(slot int32, size int) {
		if slot >= 0 && size > 0 {
			values := c.Ring.Host[int(slot)*c.Stride:][:size]
			for i, value := range values {
				values[i] = min(value, 1)
			}
		}
	}
	for _, slot := range c.Slots {
		normalize(slot, c.Width)
	}
	for _, e := range c.Extents {
		normalize(e.Slot, int(e.Count)*c.Width)
	}
}

// group is consecutive columns with the same slots and picks. They are usually fields of one row.
type group struct {
	columns      []device.Column
	slots, picks []int32
	scatter      bool
	narrow, wide []field // with picks, every field counts as wide
	width        int     // of all the columns
	narrowWidth  int
	ragged       ragged
}

// field is a column as the copies take it, by unchecked pointers. Its width is positive.
type field struct {
	ring, batch   unsafe.Pointer
	stride, width int
}

var moveRows = parallel.NewLoop(func(g **group, from, to int) { (*g).move(from, to) })

func (g *group) moveAll(columns []device.Column, scatter bool) {
	g.scatter = scatter
	for ; len(columns) > 0; columns = columns[len(g.columns):] {
		if columns[0].Extents != nil {
			g.columns = g.ragged.moveLeading(columns, scatter)
			continue
		}
		if s := leadingStacks(columns); s != nil && !scatter {
			s.gather()
			g.columns = s
			continue
		}
		g.take(columns)
		if len(g.slots) == 1 { // as in an append of one row, where the loop's few nanoseconds would show
			g.move(0, 1)
		} else {
			moveRows.Run(g, len(g.slots), 1+shareBytes/(g.width+cacheLine))
		}
	}
	// A pooled stream must not keep batches alive.
	clear(g.narrow[:cap(g.narrow)])
	clear(g.wide[:cap(g.wide)])
	g.columns, g.slots, g.picks = nil, nil, nil
}

// take makes g the first group of columns.
func (g *group) take(columns []device.Column) {
	g.slots, g.narrow, g.wide, g.width, g.narrowWidth = columns[0].Slots, g.narrow[:0], g.wide[:0], 0, 0
	g.picks = columns[0].Picks
	n, rows := 0, len(g.slots) // of each batch
	if len(g.picks) > 0 {
		if rows = int(slices.Max(g.picks)) + 1; slices.Min(g.picks) < 0 {
			panic("host: a pick is negative")
		}
	}
	for ; n < len(columns) && sameSlots(&columns[n], &columns[0]) && sameSlice(columns[n].Picks, g.picks); n++ {
		c := &columns[n]
		if c.Width < 0 || c.Stride < 0 || rows*c.Width > len(c.Batch.Host) {
			panic("host: a column is larger than its batch")
		}
		if f := (field{start(c.Ring.Host), start(c.Batch.Host), c.Stride, c.Width}); c.Width >= wideBytes || g.picks != nil && c.Width > 0 {
			g.wide = append(g.wide, f)
		} else if c.Width > 0 {
			g.narrow, g.narrowWidth = append(g.narrow, f), g.narrowWidth+c.Width
		}
		g.width += c.Width
	}
	g.columns = columns[:n]
}

// sameSlots reports whether two columns share their slice of slots or extents.
func sameSlots(a, b *device.Column) bool {
	return sameSlice(a.Slots, b.Slots) && sameSlice(a.Extents, b.Extents)
}

func sameSlice[T any](a, b []T) bool {
	return len(a) == len(b) && unsafe.SliceData(a) == unsafe.SliceData(b)
}

// move copies the rows numbered from up to, but not including, to.
func (g *group) move(from, to int) {
	slots := g.slots[from:to]
	if holes := g.check(slots); holes && !g.scatter {
		g.clearHoles(from, to)
	}
	if len(g.narrow) > 0 {
		g.copyNarrow(from, slots)
	}
	if len(g.wide) == 0 {
		return
	}
	if g.width < wideBytes { // picked rows, too short to write past the cache
		g.copyWide(from, slots, copyBytes)
		return
	}
	by, uncached := wideCopy(len(g.slots)*g.width, len(g.slots), g.scatter)
	if g.copyWide(from, slots, by); uncached {
		finishUncached()
	}
}

// wideCopy chooses how to copy the wide values of a move that has size bytes, in some rows or extents.
// If the copy is uncached, finishUncached must follow it.
func wideCopy(size, pieces int, scatter bool) (by func(dst, src []byte), uncached bool) {
	switch {
	case size < coldBytes && (scatter || pieces == 1): // what is copied is probably in the cache
		return copyBytes, false
	case size < uncachedBytes && !scatter: // the batch is about to be read, and rows in a ring are not
		return copyCold, false
	default:
		return copyUncached, true
	}
}

// check panics unless every ring has the slots, and reports whether any is -1.
func (g *group) check(slots []int32) (holes bool) {
	signs, highest := int32(0), int32(-1)
	for _, slot := range slots {
		signs, highest = signs|slot, max(highest, slot)
	}
	for i := range g.columns {
		if c := &g.columns[i]; highest >= 0 && c.Width > 0 && int(highest)*c.Stride+c.Width > len(c.Ring.Host) {
			panic("host: a slot is outside its ring")
		}
	}
	return signs < 0
}

// copyWide copies the wide fields of the rows from first on. Where one field fills its slots, as a frame does,
// consecutive slots and rows make one copy.
func (g *group) copyWide(first int, slots []int32, by func(dst, src []byte)) {
	dense := len(g.wide) == 1 && g.wide[0].width == g.wide[0].stride
	for from, to := 0, 1; from < len(slots); from, to = to, to+1 {
		slot, row := int(slots[from]), g.row(first+from)
		if slot < 0 {
			continue
		}
		for dense && to < len(slots) && int(slots[to]) == slot+to-from && g.row(first+to) == row+to-from {
			to++
		}
		for _, f := range g.wide {
			dst, src := orient(unsafe.Add(f.ring, slot*f.stride), unsafe.Add(f.batch, row*f.width), g.scatter)
			by(unsafe.Slice((*byte)(dst), (to-from)*f.width), unsafe.Slice((*byte)(src), (to-from)*f.width))
		}
	}
}

// row returns the row of the batch that goes with g.slots[i].
func (g *group) row(i int) int {
	if g.picks != nil {
		return int(g.picks[i])
	}
	return i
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
