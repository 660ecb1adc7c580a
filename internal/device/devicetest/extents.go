package devicetest

import (
	"fmt"

	"github.com/replayring/replayring/internal/device"
)

// addExtents places a column with a ring of its own. Its ring and its batch lie some bytes past a multiple of 16.
// The model copies its slots one by one.
func (l *layout) addExtents(width, ringGap, batchGap int, extents []device.Extent) {
	var slots []int32
	for _, e := range extents {
		for i := range e.Count {
			if e.Slot < 0 {
				slots = append(slots, -1)
			} else {
				slots = append(slots, e.Slot+i)
			}
		}
	}
	l.add((l.ring+15)&^15+ringGap, width, width, -l.batch&15+batchGap, slots)
	l.last().extents = extents
}

// extents returns n extents of least to most slots that do not overlap, about one in holes of them at -1.
// Some follow each other in the ring.
func (r *rig) extents(n, least, most, holes int) []device.Extent {
	extents, next := make([]device.Extent, n), int32(0)
	for i := range extents {
		extents[i] = device.Extent{Slot: next, Count: int32(least + r.random.IntN(most-least+1))}
		next += extents[i].Count + pick[int32](r, 0, 0, 0, 1, 6)
		if holes > 0 && r.random.IntN(holes) == 0 {
			extents[i].Slot = -1
		}
	}
	for range n / 3 {
		a, b := r.random.IntN(n), r.random.IntN(n)
		extents[a], extents[b] = extents[b], extents[a]
	}
	return extents
}

// movesRandomExtents mixes columns that have extents with columns that have slots, at every alignment.
func movesRandomExtents(r *rig) {
	for round := range 120 {
		var l layout
		for range 1 + r.random.IntN(3) {
			extents := r.extents(r.random.IntN(pick(r, 3, 20, 100)), 0, pick(r, 0, 1, 5, 70), pick(r, 0, 0, 2, 10))
			for range 1 + r.random.IntN(3) {
				unit := pick(r, 1, 2, 4, 8, 16)
				l.addExtents(unit*pick(r, 0, 1, 1, 1, 1, 3), unit*r.random.IntN(3), unit*r.random.IntN(3), extents)
				l.last().bools = round%2 == 0 && r.random.IntN(4) == 0
				if r.random.IntN(8) == 0 {
					extents = extents[:len(extents)/2] // starts alike, but is another slice
				}
			}
			if r.random.IntN(2) == 0 {
				l.add((l.ring+15)&^15, 24, 20, -l.batch&15, r.slots(r.random.IntN(9), 9, 5))
			}
		}
		if r.move(fmt.Sprint("layout ", round), &l, true); round%2 == 1 {
			r.move(fmt.Sprint("layout ", round), &l, false)
		}
	}
}

// movesManyExtents has batches large enough for any path that is kept for those: of tokens, of short strings,
// of images, and of one long row.
func movesManyExtents(r *rig) {
	for _, c := range []struct {
		n, least, most, holes int
		widths                []int
	}{
		{50, 256, 4096, 0, []int{4, 4, 4}}, {130, 256, 4096, 9, []int{4, 2, 8, 1}}, {30_000, 0, 9, 50, []int{1}},
		{9, 0, 4, 5, []int{7056, 7056}}, {1, 300_001, 300_001, 0, []int{16, 1}},
	} {
		var l layout
		extents := r.extents(c.n, c.least, c.most, c.holes)
		for _, width := range c.widths {
			l.addExtents(width, 0, 0, extents)
		}
		r.moveBothWays(fmt.Sprintf("extents %+v", c), &l)
	}
}

// movesExtentsFromHostMemory also reuses the extents at once, and gathers some twice.
func movesExtentsFromHostMemory(r *rig) {
	ring, batch := r.upload([]byte("........")), r.alloc(9)
	extents, source := []device.Extent{{Slot: 5, Count: 3}, {Slot: 8}, {Slot: -1, Count: 1}, {Slot: 1, Count: 2}}, []byte("abcdef")
	r.must(r.stream.Scatter([]device.Column{{Ring: ring, Stride: 1, Width: 1, Extents: extents, Batch: device.HostSpan(source)}}))
	copy(extents, []device.Extent{{Slot: 2, Count: 4}, {Slot: -1, Count: 2}, {Slot: 6}, {Slot: 1, Count: 3}})
	r.must(r.stream.Gather([]device.Column{{Ring: device.HostSpan(source), Stride: 1, Width: 1, Extents: extents, Batch: batch}}))
	clear(extents)
	clear(source)
	r.same("a scatter from the host", r.read(ring), []byte(".ef..abc"))
	r.same("a gather from the host", r.read(batch), []byte("cdef\x00\x00bcd"))
}
