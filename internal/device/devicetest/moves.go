package devicetest

import (
	"fmt"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/device"
)

// layout is the columns of one call, as offsets into one ring and one batch.
type layout struct {
	columns     []placedColumn
	ring, batch int // sizes so far
}

type placedColumn struct {
	ring, batch   int
	stride, width int
	slots, picks  []int32
	extents       []device.Extent // if not nil, the device gets these, and slots spells them out
	rows          int             // of the batch
	bools         bool
}

// add places a column at the given offset of the ring, with its batch gap bytes after the last one's.
func (l *layout) add(ring, stride, width, gap int, slots []int32) {
	l.columns = append(l.columns, placedColumn{ring: ring, batch: l.batch + gap, stride: stride, width: width, slots: slots, rows: len(slots)})
	l.batch += gap + len(slots)*width
	for _, slot := range slots {
		l.ring = max(l.ring, ring+int(slot)*stride+width)
	}
	l.ring = max(l.ring, ring)
}

// last returns the column that was added last.
func (l *layout) last() *placedColumn { return &l.columns[len(l.columns)-1] }

// pick gives the last column some picks, and a batch that ends with the highest.
func (l *layout) pick(picks []int32) {
	c := l.last()
	c.picks, c.rows = picks, int(slices.Max(picks))+1
	l.batch = c.batch + c.rows*c.width
}

// addRows places columns of the given widths side by side, each batch aligned to 16 bytes.
func (l *layout) addRows(stride int, widths []int, slots []int32) {
	offset := 0
	for _, width := range widths {
		l.add(offset, stride, width, -l.batch&15, slots)
		offset += width
	}
}

// move does a gather or a scatter on noise, and compares all of both sides with a copy made row by row.
func (r *rig) move(what string, l *layout, scatter bool) {
	r.Helper()
	const margin = 64
	ring, batch := r.noise(l.ring+margin), r.noise(l.batch+margin)
	ringSpan, batchSpan := r.upload(ring), r.upload(batch)
	columns := make([]device.Column, len(l.columns))
	for i, c := range l.columns {
		columns[i] = device.Column{
			Ring: ringSpan.Slice(c.ring, l.ring), Stride: c.stride, Width: c.width,
			Slots: c.slots, Batch: batchSpan.Slice(c.batch, c.batch+c.rows*c.width), Picks: c.picks, Bools: c.bools,
		}
		if c.extents != nil {
			columns[i].Slots, columns[i].Extents = nil, c.extents
		}
		if rows := columns[i].Rows(); rows != len(c.slots) {
			r.Fatalf("%s: column %d counts %d rows, want %d", what, i, rows, len(c.slots))
		}
		for row, slot := range c.slots {
			if c.picks != nil {
				row = int(c.picks[row])
			}
			inBatch := batch[c.batch+row*c.width:][:c.width]
			switch at := c.ring + int(slot)*c.stride; {
			case scatter && slot >= 0 && c.bools:
				for j, value := range inBatch {
					ring[at+j] = min(value, 1)
				}
			case scatter && slot >= 0:
				copy(ring[at:], inBatch)
			case slot >= 0:
				copy(inBatch, ring[at:])
			case !scatter:
				clear(inBatch)
			}
		}
	}
	if scatter {
		what = "scatter of " + what
		r.must(r.stream.Scatter(columns))
	} else {
		what = "gather of " + what
		r.must(r.stream.Gather(columns))
	}
	r.same("the ring after a "+what, r.read(ringSpan), ring)
	r.same("the batch after a "+what, r.read(batchSpan), batch)
	r.reopen()
}

func (r *rig) moveBothWays(what string, l *layout) {
	r.Helper()
	r.move(what, l, false)
	r.move(what, l, true)
}

// slots returns n different slots below capacity in random order, about one in holes of them -1.
func (r *rig) slots(n, capacity, holes int) []int32 {
	slots := make([]int32, n)
	for i, slot := range r.random.Perm(capacity)[:n] {
		slots[i] = int32(slot)
		if holes > 0 && r.random.IntN(holes) == 0 {
			slots[i] = -1
		}
	}
	return slots
}

// movesEveryWidth is also the test of many columns: each call has 300, on one slice of slots.
func movesEveryWidth(r *rig) {
	for _, alignment := range []int{1, 4, 16} {
		for _, slots := range [][]int32{{2, 0, 1}, {1, -1, 0}} {
			var l layout
			offset := 0
			for width := range 300 {
				l.add(offset, 48_000+alignment, width, alignment+(-l.batch&(alignment-1)), slots)
				offset += (width + alignment - 1) &^ (alignment - 1)
			}
			r.moveBothWays(fmt.Sprintf("all widths aligned to %d, slots %v", alignment, slots), &l)
		}
	}
}

// movesRandomLayouts gives each group of columns a part of the ring, and mixes the alignments of
// ring, stride, width and batch.
func movesRandomLayouts(r *rig) {
	multiple := func(below int) int { return pick(r, 1, 2, 4, 8, 16) * r.random.IntN(below) }
	for round := range 80 {
		var l layout
		for range 1 + r.random.IntN(3) {
			rows := r.random.IntN(pick(r, 3, 20, 70))
			slots := r.slots(rows, 80, pick(r, 0, 0, 2, 10))
			offset, stride := (l.ring+15)&^15+multiple(2), 800+multiple(4)
			for range 1 + r.random.IntN(4) {
				width := multiple(12)
				l.add(offset, stride, width, -l.batch&15+multiple(2), slots)
				offset += width + multiple(2)
				if r.random.IntN(8) == 0 {
					slots = slots[:len(slots)/2] // starts alike, but is another slice
				}
			}
		}
		r.moveBothWays(fmt.Sprint("layout ", round), &l)
	}
}

// movesTables has the rows of real tables, in batches large enough for any path that is kept for those.
func movesTables(r *rig) {
	control, pixels := []int{68, 68, 24, 4, 1, 1}, []int{28224, 28224, 8, 4, 1, 1}
	for _, table := range []struct {
		stride      int
		widths      []int
		rows, holes int
	}{
		{192, control, 1, 0}, {192, control, 256, 0}, {192, control, 9001, 9},
		{56512, pixels, 3, 0}, {56512, pixels, 101, 20}, {9011, []int{5003, 3, 4001}, 500, 20},
	} {
		var l layout
		l.addRows(table.stride, table.widths, r.slots(table.rows, table.rows+9, table.holes))
		r.moveBothWays(fmt.Sprintf("%d rows of %v", table.rows, table.widths), &l)
	}
}

// movesManyGroups is like an append of many small records: ranges of consecutive slots, each with its columns.
func movesManyGroups(r *rig) {
	var l layout
	next := int32(0)
	for range 1500 {
		slots := make([]int32, r.random.IntN(4))
		for i := range slots {
			slots[i] = next
			next++
		}
		l.addRows(32, []int{20, 4, 1}, slots)
	}
	r.moveBothWays("1500 groups", &l)
}

func movesHugeRow(r *rig) {
	for _, c := range []struct{ ring, width, gap, slot int }{
		{0, 5 << 20, 0, 0}, {3, 300_001, 5, 0}, {0, 300_001, 16, -1}, {4, 70_004, 8, 1},
	} {
		var l layout
		l.add(c.ring, c.width, c.width, c.gap, []int32{int32(c.slot)})
		r.moveBothWays(fmt.Sprintf("one row %+v", c), &l)
	}
}

// gathersOverlappingColumns reads bytes more than once, as repeated draws and stacks of frames do.
func gathersOverlappingColumns(r *rig) {
	var l layout
	slots := []int32{4, 4, -1, 0, 4, 1, 0}
	l.add(0, 24, 24, 0, slots)
	l.add(8, 24, 9, 3, slots)
	l.add(0, 8, 40, 0, slots)
	l.add(5, 0, 7, 0, slots)
	l.add(0, 24, 24, 0, []int32{1, 1})
	l.add(0, 24, 24, 0, slots)
	r.move("overlapping columns", &l, false)
}

// gathersStacks reads stacks of frames from one ring, each by slots of its own, with a packed field between two of them.
func gathersStacks(r *rig) {
	const frame = 7056
	for _, n := range []int{1, 4, 128} {
		var l layout
		for stack := range 3 {
			l.add(0, frame, frame, stack, r.slots(n, n+2, 9))
			if stack == 1 {
				l.add(16, 32, 4, 0, r.slots(n, n, 0))
			}
		}
		r.move(fmt.Sprint("stacks of ", n, " frames"), &l, false)
	}
}

// scattersPickedRows has runs of slots and runs of picks that end at different rows, and picks that repeat.
func scattersPickedRows(r *rig) {
	runs := func(n int, jumps ...int32) []int32 {
		values, next := make([]int32, n), int32(1)
		for i := range values {
			values[i] = next
			next += pick(r, jumps...)
		}
		return values
	}
	for _, width := range []int{1, 6, 20, 48, 2100, 7056} {
		for _, n := range []int{1, 7, 260} {
			var l layout
			for _, slots := range [][]int32{runs(n, 1, 1, 1, 2), r.slots(n, n+3, 5)} {
				picks := runs(n, 1, 1, 1, 0, 3)
				for _, picks := range [][]int32{picks, nil, r.slots(n, 2*n, 0), picks, picks} {
					if l.add((l.ring+15)&^15, width, width, -l.batch&15, slots); picks != nil {
						l.pick(picks)
					}
				}
			}
			r.move(fmt.Sprintf("%d picked rows of %d bytes", n, width), &l, true)
		}
	}
}

// scattersBools has enough noise for every value of a byte, and columns that are not bools on the same slots.
func scattersBools(r *rig) {
	var l layout
	slots, offset := r.slots(600, 610, 9), 0
	for _, width := range []int{32, 8, 4, 2, 1, 0} {
		for _, bools := range []bool{true, false} {
			l.add(offset, 96, width, -l.batch&15, slots)
			l.last().bools, offset = bools, offset+width
		}
	}
	r.move("bools", &l, true)
}

func movesPast4GiB(r *rig) {
	if os.Getenv("REPLAYRING_TEST_LARGE") == "" {
		r.Skip("set REPLAYRING_TEST_LARGE=1 to reserve 4 GiB")
	}
	const stride = 4096
	slots := []int32{1<<20 + 1, 1<<19 + 2, 1<<20 - 1}
	ring := r.reserve(1<<32 + 2*stride)
	for _, width := range []int{1, 68, stride} {
		data, back := r.noise(len(slots)*width), r.alloc(len(slots)*width)
		r.must(r.stream.Scatter([]device.Column{{Ring: ring, Stride: stride, Width: width, Slots: slots, Batch: r.upload(data)}}))
		for row, slot := range slots {
			at := int(slot) * stride
			r.same("a far slot", r.read(ring.Slice(at, at+width)), data[row*width:][:width])
		}
		r.must(r.stream.Gather([]device.Column{{Ring: ring, Stride: stride, Width: width, Slots: slots, Batch: back}}))
		r.same("a gather of far slots", r.read(back), data)
	}
	r.same("the start of the ring", r.read(ring.Slice(0, 3*stride)), make([]byte, 3*stride))
}

// movesFromHostMemory mixes sources on the host and on the device in one call, and reuses the host's at once.
func movesFromHostMemory(r *rig) {
	slots := []int32{2, 0, 1}
	for _, widths := range [][]int{{1}, {3, 16, 8, 21}, {4, 3 << 20, 5}, {7 << 20, 2}} {
		var scatter, gather []device.Column
		var sources, wanted [][]byte
		for i, width := range widths {
			data := r.noise(1 + 3*width)[1:]
			source := device.HostSpan(data)
			if i == 2 {
				source = r.upload(data)
			}
			scatter = append(scatter, device.Column{Ring: r.alloc(3 * width), Stride: width, Width: width, Slots: slots, Batch: source})
			gather = append(gather, device.Column{Ring: source, Stride: width, Width: width, Slots: []int32{1, 2, 0}, Batch: r.alloc(3 * width)})
			sources, wanted = append(sources, data), append(wanted, slices.Concat(data[width:], data[:width]))
		}
		r.must(r.stream.Scatter(scatter))
		r.must(r.stream.Gather(gather))
		for _, data := range sources {
			clear(data)
		}
		for i, want := range wanted {
			r.same("a scatter from the host", r.read(scatter[i].Ring), want)
			r.same("a gather from the host", r.read(gather[i].Batch), want)
		}
		r.reopen()
	}
}
