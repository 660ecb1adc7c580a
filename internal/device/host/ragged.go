package host

import (
	"sort"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

// blockExtents are copied while as many more are fetched from memory.
const blockExtents = 16

// ragged is consecutive columns with the same extents, as the fields on one axis are.
// Cores divide the rows of the batch, not the extents, so one long extent is shared as well as many short ones.
type ragged struct {
	columns []device.Column
	extents []device.Extent
	starts  []int // the row of the batch at which each block of extents starts
	scatter bool

	copyWide func(dst, src []byte)
	uncached bool
}

var moveExtents = parallel.NewLoop(func(r **ragged, from, to int) { (*r).move(from, to) })

// moveLeading moves the columns that share the first one's extents, and returns them.
func (r *ragged) moveLeading(columns []device.Column, scatter bool) []device.Column {
	r.extents, r.scatter = columns[0].Extents, scatter
	rows, end := r.measure()
	n, width := 0, 0
	for ; n < len(columns) && sameSlots(&columns[n], &columns[0]); n++ {
		c := &columns[n]
		if c.Width < 0 || c.Stride != c.Width || c.Slots != nil || c.Picks != nil {
			panic("host: a column with extents has a stride, slots or picks")
		}
		if rows*c.Width > len(c.Batch.Host) || end*c.Width > len(c.Ring.Host) {
			panic("host: extents are outside their ring or their batch")
		}
		width += c.Width
	}
	if r.columns = columns[:n]; rows*width > 0 {
		r.copyWide, r.uncached = wideCopy(rows*width, len(r.extents), scatter)
		shares := max(1, (rows*width+n*len(r.extents)*cacheLine)/shareBytes)
		moveExtents.Run(r, rows, max(1, rows/shares))
	}
	r.columns, r.extents = nil, nil
	return columns[:n]
}

// measure fills r.starts. It returns the rows of the batch, and the slot after the highest.
func (r *ragged) measure() (rows, end int) {
	r.starts = r.starts[:0]
	for i, e := range r.extents {
		if i%blockExtents == 0 {
			r.starts = append(r.starts, rows)
		}
		if e.Count < 0 {
			panic("host: an extent's count is negative")
		}
		if rows += int(e.Count); e.Slot >= 0 && e.Count > 0 {
			end = max(end, int(e.Slot)+int(e.Count))
		}
	}
	return rows, end
}

// move copies the rows of the batch from one up to, but not including, another.
func (r *ragged) move(from, to int) {
	var room [blockExtents]device.Extent
	for block := sort.SearchInts(r.starts, from+1) - 1; block < len(r.starts) && r.starts[block] < to; block++ {
		extents := clip(room[:0], r.block(block), from-r.starts[block], to-r.starts[block])
		for i := range r.columns {
			if c := &r.columns[i]; c.Width > 0 {
				if !r.scatter { // another core may be writing the next block
					prefetchExtents(c.Ring.Host, c.Width, r.block(block+1))
				}
				r.copyExtents(c.Ring.Host, c.Batch.Host[max(from, r.starts[block])*c.Width:to*c.Width], c.Width, extents)
			}
		}
	}
	if r.uncached {
		finishUncached()
	}
}

// block returns the extents of a block. Past the last there are none.
func (r *ragged) block(number int) []device.Extent {
	return r.extents[min(number*blockExtents, len(r.extents)):min((number+1)*blockExtents, len(r.extents))]
}

// clip appends to kept what some extents have of their rows from one up to another.
// It leaves out those that are empty, and joins those that follow each other in the ring, as an append's do.
func clip(kept, extents []device.Extent, from, to int) []device.Extent {
	row, next := 0, -1 // next is the slot after the last that was kept
	for _, e := range extents {
		first, end := max(row, from), min(row+int(e.Count), to)
		slot := int(e.Slot) + first - row
		row += int(e.Count)
		switch count := int32(end - first); {
		case end <= first:
		case e.Slot < 0:
			kept, next = append(kept, device.Extent{Slot: -1, Count: count}), -1
		case slot == next:
			kept[len(kept)-1].Count += count
			next += end - first
		default:
			kept, next = append(kept, device.Extent{Slot: int32(slot), Count: count}), slot+end-first
		}
	}
	return kept
}

// copyExtents copies one column of some extents, none of them empty, which begin at the start of batch.
func (r *ragged) copyExtents(ring, batch []byte, width int, extents []device.Extent) {
	for _, e := range extents {
		at, size := int(e.Slot)*width, int(e.Count)*width
		dst := batch[:size]
		batch = batch[size:]
		if e.Slot < 0 {
			if !r.scatter {
				clear(dst)
			}
			continue
		}
		src := ring[at:][:size]
		if r.scatter {
			dst, src = src, dst
		}
		if size < wideBytes {
			copy(dst, src)
		} else {
			r.copyWide(dst, src)
		}
	}
}
