package store

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"sync"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

const (
	blobAlignment = 8
	largestCopied = 2 << 10 // a larger blob is not copied, but written from where it lies
	largestPooled = 1 << 20 // a record with a larger buffer is not reused
)

// record is a set in its stored form. It shares the memory of the set's large blobs.
type record struct {
	copied  []byte // the record's header, then all of the payload but the large blobs
	splices []splice
	parts   [][]byte // copied and the large blobs, in the order in which they are written
	size    int64    // of the whole record; while encoding, of the large blobs so far
}

// splice is a large blob, and the place in the copied bytes where it belongs.
type splice struct {
	at   int
	blob []byte
}

var records = sync.Pool{New: func() any { return new(record) }}

// encode returns set's record, which the caller must release. The payload's checksum is computed here, before the
// log is locked. Only the position and the header's checksum are left for at.
func encode(set *effect.Set) *record { return newRecord(func(r *record) { r.set(set) }) }

func newRecord(addPayload func(*record)) *record {
	r := records.Get().(*record)
	r.copied = append(r.copied[:0], make([]byte, recordHeaderSize)...)
	r.size = 0
	addPayload(r)
	r.size += int64(len(r.copied))

	from := 0
	for _, s := range r.splices {
		r.parts = append(r.parts, r.copied[from:s.at], s.blob)
		from = s.at
	}
	r.parts = append(r.parts, r.copied[from:])

	sum := checksum(r.parts[0][recordHeaderSize:])
	for _, part := range r.parts[1:] {
		sum = crc32.Update(sum, castagnoli, part)
	}
	binary.LittleEndian.PutUint64(r.copied[8:], uint64(r.size-recordHeaderSize))
	binary.LittleEndian.PutUint32(r.copied[16:], sum)
	return r
}

// at completes the header of a record that starts at position, and returns the bytes to write.
func (r *record) at(position int64) [][]byte {
	binary.LittleEndian.PutUint64(r.copied, uint64(position))
	binary.LittleEndian.PutUint32(r.copied[20:], checksum(r.copied[:20]))
	return r.parts
}

func (r *record) release() {
	clear(r.splices)
	clear(r.parts)
	r.splices, r.parts = r.splices[:0], r.parts[:0]
	if cap(r.copied) <= largestPooled {
		records.Put(r)
	}
}

func (r *record) set(set *effect.Set) {
	r.number(len(set.Definitions))
	for _, d := range set.Definitions {
		r.text(d.Kind)
		r.text(d.Name)
		r.text(d.Epoch)
		r.blob(d.JSON)
	}
	r.number(len(set.Changes))
	for _, c := range set.Changes {
		r.change(c)
	}
	r.number(len(set.Marks))
	for _, m := range set.Marks {
		r.text(m.Key)
		r.blob(m.Value)
	}
}

func (r *record) change(c effect.Change) {
	r.text(c.Epoch)
	r.number(len(c.Counters))
	for _, counter := range c.Counters {
		r.copied = binary.LittleEndian.AppendUint64(r.copied, counter)
	}
	r.number(len(c.Writes))
	for _, w := range c.Writes {
		r.slots(w)
		r.number(len(w.Columns))
		for _, column := range w.Columns {
			r.text(column.Name)
			r.blob(column.Data)
		}
	}
}

// slots stores a write's slots as ranges if there are only two, as when a ring wraps, or if that is surely smaller than a list.
func (r *record) slots(w effect.Write) {
	ranges := 0
	// The decoder bounds a range's length by the bytes that follow it, so a range needs a byte of data for each slot.
	if slices.ContainsFunc(w.Columns, func(c effect.Column) bool { return len(c.Data) >= len(w.Slots) }) {
		ranges = effect.CountRuns(w.Slots, max(2, len(w.Slots)/2)) // a short range takes up to 6 bytes, and two listed slots take 8
	}
	if r.number(ranges); ranges == 0 {
		r.blob(elem.Bytes(w.Slots))
		return
	}
	for first, count := range effect.Runs(w.Slots) {
		r.copied = binary.AppendUvarint(r.copied, uint64(uint32(first)))
		r.number(count)
	}
}

func (r *record) number(n int) { r.copied = binary.AppendUvarint(r.copied, uint64(n)) }

func (r *record) text(s string) {
	r.number(len(s))
	r.copied = append(r.copied, s...)
}

func (r *record) blob(data []byte) {
	r.number(len(data))
	r.copied = append(r.copied, make([]byte, padding(int(r.size)+len(r.copied)))...)
	if len(data) <= largestCopied {
		r.copied = append(r.copied, data...)
		return
	}
	r.splices = append(r.splices, splice{len(r.copied), data})
	r.size += int64(len(data))
}

// padding returns the bytes from offset to the next place where a blob may start.
func padding(offset int) int { return -offset & (blobAlignment - 1) }
