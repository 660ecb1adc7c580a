package ingest

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/replayring/replayring/graph"
)

const (
	// maxWriters bounds the writers that one partition remembers.
	maxWriters = 4096
	// A writer's holes are kept in pages, so that a run stores only those that it has changed.
	pageHoles = 64
	// newestHoles is how many of a writer's holes may yet be filled, as far as a handoff or a rewind is concerned.
	newestHoles = 16
)

// writerID is a hash of a writer's name, so that long names cost no more memory. It is 0 for a record with no writer.
type writerID uint64

func writerOf(name []byte) writerID {
	sum := sha256.Sum256(name)
	return writerID(binary.LittleEndian.Uint64(sum[:]))
}

// writers knows which seqs a partition has seen.
//
// A producer may skip seqs, as one does that has a single counter for several partitions, so a skip is no gap.
// But a producer's retry may also deliver the skipped records later. So each skip is remembered as a hole,
// with the point at which the tables joined the rows on its two sides. A late record then has those rows separated.
type writers struct {
	all        *ledger[writerID, writer]
	pages      *ledger[pageKey, page]
	sparePages int
}

type writer struct {
	highest  int64
	offset   int64 // of its latest record, which tells the idle writers from the others
	previous int64 // the seq of that record
	gap      int64 // the number of the latest gap that disorder has put in its streams
	// Below floor, the holes have been forgotten. Rows before floorAt may be joined across them.
	floor   int64
	floorAt graph.Point
	pages   []int64 // their pageKey.from, in order
}

// hole is a range of seqs that have not been seen.
type hole struct {
	first, last int64
	at          graph.Point // nil if no rows are joined across it
}

// page is some holes in order, none of them below its key's from.
type page []hole

type pageKey struct {
	writer writerID
	from   int64
}

// order is how a record stands to the one that its writer sent to the partition before.
type order uint8

const (
	unsequenced order = iota
	next              // its seq is one more
	skipping          // it may follow, since the seqs between have not been seen
	disordered        // it does not follow, or nothing came before it
	duplicate
	tooOld // to tell whether it is a duplicate
)

// take notes a record's seq, and says how it stands and where its rows belong. That has no To if no rows are joined there.
func (ws writers) take(id writerID, seq, offset int64, now func() graph.Point) (o order, doubt graph.Interval) {
	w, known := ws.all.values[id]
	if !known {
		w = writer{highest: -1, previous: -2}
	}
	switch {
	case seq > w.highest:
		o = ws.advance(id, &w, seq, now)
	case seq < w.floor:
		doubt, w.floorAt = graph.Interval{To: w.floorAt}, nil
		ws.all.put(id, w)
		return tooOld, doubt
	default:
		at, late := ws.fill(id, &w, seq)
		if !late {
			return duplicate, doubt
		}
		if o, doubt = disordered, (graph.Interval{From: at, To: at}); seq-1 == w.previous {
			o = next
		}
	}
	w.previous, w.offset = seq, offset
	ws.all.put(id, w)
	return o, doubt
}

func (ws writers) advance(id writerID, w *writer, seq int64, now func() graph.Point) order {
	o, skipped := next, hole{first: w.highest + 1, last: seq - 1}
	if w.previous != w.highest {
		o = disordered
	} else if skipped.first < seq {
		o, skipped.at = skipping, now()
	}
	if w.highest = seq; skipped.first < seq {
		ws.addHole(id, w, skipped)
	}
	return o
}

// addHole adds a hole above all the writer's others. Appending is safe from an undo, which restores the shorter slice.
func (ws writers) addHole(id writerID, w *writer, h hole) {
	if len(w.pages) == 0 || len(ws.pages.values[pageKey{id, w.pages[len(w.pages)-1]}]) >= pageHoles {
		w.pages = append(w.pages, h.first)
	}
	key := pageKey{id, w.pages[len(w.pages)-1]}
	ws.pages.put(key, append(ws.pages.values[key], h))
}

// fill takes a seq out of its hole, if it is in one. It returns the hole's point.
func (ws writers) fill(id writerID, w *writer, seq int64) (at graph.Point, late bool) {
	n, exact := slices.BinarySearch(w.pages, seq)
	if !exact {
		if n--; n < 0 {
			return nil, false
		}
	}
	key := pageKey{id, w.pages[n]}
	holes := ws.pages.values[key]
	i, _ := slices.BinarySearchFunc(holes, seq, func(h hole, seq int64) int { return cmp.Compare(h.last, seq) })
	if i == len(holes) || holes[i].first > seq {
		return nil, false
	}
	h := holes[i]
	rest := slices.DeleteFunc(page{{h.first, seq - 1, h.at}, {seq + 1, h.last, h.at}}, func(h hole) bool { return h.first > h.last })
	switch holes = slices.Concat(holes[:i], rest, holes[i+1:]); {
	case len(holes) == 0:
		ws.pages.delete(key)
		w.pages = slices.Concat(w.pages[:n], w.pages[n+1:])
	case len(holes) > pageHoles:
		lower, upper := slices.Clip(holes[:pageHoles/2]), holes[pageHoles/2:]
		ws.pages.put(key, lower)
		ws.pages.put(pageKey{id, upper[0].first}, upper)
		w.pages = slices.Concat(w.pages[:n+1], []int64{upper[0].first}, w.pages[n+1:])
	default:
		ws.pages.put(key, holes)
	}
	return h.at, true
}

// noteGap gives a writer's streams a gap with this number.
func (ws writers) noteGap(id writerID, gap int64) {
	w := ws.all.values[id]
	w.gap = gap
	ws.all.put(id, w)
}

// trim enforces the bounds. It forgets an eighth of the writers at a time, so that the sort is rare.
func (ws writers) trim(doubt func(writerID, graph.Interval)) {
	if len(ws.all.values) > maxWriters {
		for _, id := range byRecency(ws.all.values)[maxWriters-maxWriters/8:] {
			ws.release(id, doubt)
			ws.forget(id)
		}
	}
	for len(ws.pages.values) > 2*len(ws.all.values)+ws.sparePages {
		ws.forgetOldestPage()
	}
}

// byRecency returns the writers, most recent first.
func byRecency(all map[writerID]writer) []writerID {
	return slices.SortedFunc(maps.Keys(all), func(a, b writerID) int { return cmp.Compare(all[b].offset, all[a].offset) })
}

// release is for a writer whose late records would no longer be recognised here, as when another server reads on.
// It calls doubt for each of the newest holes that rows are joined across, which it then takes to be separated.
func (ws writers) release(id writerID, doubt func(writerID, graph.Interval)) {
	left := newestHoles
	for pages := ws.all.values[id].pages; len(pages) > 0 && left > 0; pages = pages[:len(pages)-1] {
		key := pageKey{id, pages[len(pages)-1]}
		holes := slices.Clone(ws.pages.values[key])
		for i := len(holes) - 1; i >= 0 && left > 0; i, left = i-1, left-1 {
			if at := holes[i].at; at != nil {
				doubt(id, graph.Interval{From: at, To: at})
				holes[i].at = nil
				ws.pages.put(key, holes)
			}
		}
	}
}

func (ws writers) releaseAll(doubt func(writerID, graph.Interval)) {
	for id := range ws.all.values {
		ws.release(id, doubt)
	}
}

// forgetAll is for a partition whose records are to be applied again.
func (ws writers) forgetAll(doubt func(writerID, graph.Interval)) {
	ws.releaseAll(doubt)
	ws.all.clear()
	ws.pages.clear()
}

func (ws writers) forget(id writerID) {
	for _, from := range ws.all.values[id].pages {
		ws.pages.delete(pageKey{id, from})
	}
	ws.all.delete(id)
}

// forgetOldestPage takes from the writer with the most pages, so that one with few holes keeps them for good.
func (ws writers) forgetOldestPage() {
	var id writerID
	var w writer
	for otherID, other := range ws.all.values {
		if len(other.pages) > len(w.pages) {
			id, w = otherID, other
		}
	}
	key := pageKey{id, w.pages[0]}
	for _, h := range ws.pages.values[key] {
		if w.floor = h.last + 1; h.at != nil {
			w.floorAt = h.at
		}
	}
	w.pages = w.pages[1:]
	ws.pages.delete(key)
	ws.all.put(id, w)
}
