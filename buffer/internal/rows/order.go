package rows

import (
	"fmt"
	"iter"
	"slices"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/fault"
)

// order lists a pool's rows by id, which gives ranks, and the slot of an id by binary search. It is not stored.
//
// A new row gets the entry at the end of the list. A row that goes leaves its entry behind, marked as dead.
// Once the list is long, a sweep moves the live entries to the front. It takes a few steps with each new row,
// so that no append pays for the whole list. While it lasts, the entries from swept up to unswept are a gap.
type order struct {
	ids       *state.Array[ID] // rising, outside the gap
	slots     *state.Array[Slot]
	live      *bitmap
	entries   *state.Array[int32] // by slot: its row's entry
	marks     *state.Value[marks]
	sweepFrom int32 // the length at which a sweep begins
	domain    *state.Domain
	moving    struct { // the memory of sweep
		from, to, slots [sweepSteps]int32
		ids             [sweepSteps]ID
	}
}

// marks are places in the list.
type marks struct {
	first          int32 // the first live entry, if there is one
	swept, unswept int32 // both 0 between sweeps
	end            int32
}

// sweepSteps is how many entries a sweep passes for each new row. A sweep that begins at 3/2 of the capacity then ends
// before 7/4 of it, and leaves at most 5/4. On average, a new row moves about two entries.
const sweepSteps = 7

func newOrder(s *state.Set, slots *state.Domain, capacity int) *order {
	sweepFrom := capacity + capacity/2 + 2
	length := sweepFrom + sweepFrom/(sweepSteps-1) + 2
	d := state.NewDomain(s, length, nil)
	return &order{
		ids: state.NewArray[ID](d, ""), slots: state.NewArray[Slot](d, ""), live: newBitmap(s, "", length, true),
		entries: state.NewArray[int32](slots, ""), marks: state.NewValue(s, marks{}), sweepFrom: int32(sweepFrom), domain: d,
	}
}

// undoBytes allows for a new row's entry, the two that it moves, and their bits.
func (o *order) undoBytes() int { return 4 * o.domain.UndoBytes() }

// oldest returns the lowest id. The list must not be empty.
func (o *order) oldest() ID { return o.ids.At(o.marks.Get().first) }

// add lists a row whose id is the highest so far.
func (o *order) add(id ID, slot Slot) {
	m := o.marks.Get()
	if o.live.ones.Get() == 0 {
		m = marks{}
	}
	o.ids.Set(m.end, id)
	o.slots.Set(m.end, slot)
	o.entries.Set(slot, m.end)
	o.live.put(true, m.end)
	if m.end++; m.unswept > 0 || m.end >= o.sweepFrom {
		m = o.sweep(m)
	}
	o.marks.Set(m)
}

// sweep takes the steps for one new row. The entries move together, so that their cache misses overlap.
func (o *order) sweep(m marks) marks {
	moving, n := &o.moving, 0
	for stop := min(m.end, m.unswept+sweepSteps); m.unswept < stop; m.unswept++ {
		if o.live.has(m.unswept) {
			moving.from[n], moving.to[n], moving.ids[n], moving.slots[n] = m.unswept, m.swept, o.ids.At(m.unswept), o.slots.At(m.unswept)
			m.first, m.swept, n = min(m.first, m.swept), m.swept+1, n+1
		}
	}
	o.live.put(false, moving.from[:n]...)
	o.live.put(true, moving.to[:n]...)
	o.ids.Put(moving.to[:n], moving.ids[:n])
	o.slots.Put(moving.to[:n], moving.slots[:n])
	o.entries.Put(moving.slots[:n], moving.to[:n])
	if m.unswept == m.end {
		return marks{first: m.first, end: m.swept}
	}
	return m
}

func (o *order) delete(slot Slot) {
	entry := o.entries.At(slot)
	o.live.put(false, entry)
	if m := o.marks.Get(); entry == m.first && o.live.ones.Get() > 0 {
		m.first = o.live.nextOne(entry)
		o.marks.Set(m)
	}
}

// clear leaves the counts of live entries to the state's Rebuild.
func (o *order) clear() {
	o.live.clear()
	o.marks.Set(marks{})
}

// search finds for each id the last entry with no higher id, or else the first entry. The list must not be empty.
// All the searches halve their ranges together, with no branch, so that their cache misses overlap.
func (o *order) search(ids []ID, into []int32) {
	m, listed := o.marks.Get(), o.ids.Values()
	gap := m.unswept - m.swept
	skipGap := func(place int32) int32 { return place + gap&((m.swept-1-place)>>31) }
	into = into[:len(ids)]
	clear(into)
	for length := m.end - gap; length > 1; length -= length / 2 {
		half := length / 2
		for i, place := range into {
			into[i] = place + half&^int32((ids[i]-listed[skipGap(place+half)])>>63)
		}
	}
	for i, place := range into {
		into[i] = skipGap(place)
	}
}

// searches is how many go together. Their cache lines stay in the cache.
const searches = 256

// lookUp gives the slot of each id, or None.
func (o *order) lookUp(ids []ID, into []Slot) {
	if o.live.ones.Get() == 0 {
		Fill(into[:len(ids)], None)
		return
	}
	for some := range slices.Chunk(ids, searches) {
		o.search(some, into)
		for i, entry := range into[:len(some)] {
			if into[i] = o.slots.At(entry); o.ids.At(entry) != some[i] || !o.live.has(entry) {
				into[i] = None
			}
		}
		into = into[len(some):]
	}
}

// before counts the rows with a lower id.
func (o *order) before(id ID) int {
	if o.live.ones.Get() == 0 || id <= o.oldest() {
		return 0
	}
	var entry [1]int32
	o.search([]ID{id - 1}, entry[:])
	if o.live.has(entry[0]) {
		return o.live.rank(entry[0]) + 1
	}
	return o.live.rank(entry[0])
}

// find replaces each rank with the slot of the row whose rank is first plus that.
func (o *order) find(first int, ranks []Slot) {
	o.live.find(0, first, ranks)
	slots := o.slots.Values()
	for i, entry := range ranks {
		ranks[i] = slots[entry]
	}
}

// rebuild lists some rows, which come in any order. Unless there are none, it must not be part of a transaction.
func (o *order) rebuild(held iter.Seq2[ID, Slot]) error {
	o.clear()
	var end int32
	for id := range held {
		o.ids.Set(end, id)
		o.live.put(true, end)
		end++
	}
	slices.Sort(o.ids.Values()[:end])
	o.marks.Set(marks{end: end})
	for id, slot := range held {
		entry, _ := slices.BinarySearch(o.ids.Values()[:end], id)
		if entry+1 < int(end) && o.ids.Values()[entry+1] == id {
			return fault.Malformed.Errorf("the row %d is in two slots", id)
		}
		o.slots.Set(int32(entry), slot)
		o.entries.Set(slot, int32(entry))
	}
	o.live.recountAll() // now, since the parts that are rebuilt next go through the rows by rank
	return nil
}

func (o *order) check(p *Pool) error {
	m, last, live := o.marks.Get(), ID(-1), 0
	for entry := range m.end {
		if entry >= m.swept && entry < m.unswept {
			continue
		}
		id, slot := o.ids.At(entry), o.slots.At(entry)
		if id <= last {
			return fmt.Errorf("the id %d is listed after %d", id, last)
		}
		if last = id; !o.live.has(entry) {
			continue
		}
		if live++; !p.Has(slot) || p.ID(slot) != id || o.entries.At(slot) != entry || (live == 1) != (entry == m.first) {
			return fmt.Errorf("entry %d wrongly lists the row %d in slot %d", entry, id, slot)
		}
	}
	if live != p.Len() || live != o.live.ones.Get() {
		return fmt.Errorf("%d of %d rows are listed, and %d entries are live", live, p.Len(), o.live.ones.Get())
	}
	return o.live.check()
}
