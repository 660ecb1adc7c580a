package ingest

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kbin"
)

// The memory that a record and a header are taken to need, beyond their own bytes, until they are committed.
const recordOverhead, headerOverhead = 512, 64

// fetchResult is the messages of one fetch, copied out of the broker's reply. They are valid until release.
type fetchResult struct {
	messages     []message
	next         int64 // the offset to fetch next
	end          int64 // the partition's high watermark
	cost         int   // about the memory that the messages need, in bytes
	byID         bool  // the broker checked the topic's id
	arena        []byte
	decompressor decompressor
}

var fetchResults = sync.Pool{New: func() any { return new(fetchResult) }}

func newFetchResult(next, end int64, messages ...message) *fetchResult {
	f := fetchResults.Get().(*fetchResult)
	f.messages, f.next, f.end, f.cost, f.byID, f.arena = append(f.messages, messages...), next, end, 0, false, f.arena[:0]
	return f
}

func (f *fetchResult) release() {
	clear(f.messages)
	f.messages = f.messages[:0]
	fetchResults.Put(f)
}

// clone copies data into the arena. The copy is aligned for every dtype, so the safetensors decoder needs no second one.
func (f *fetchResult) clone(data []byte) []byte {
	if data == nil {
		return nil
	}
	padded := (len(data) + 7) &^ 7
	if padded >= cap(f.arena)-len(f.arena) {
		f.arena = make([]byte, 0, max(2*cap(f.arena), padded, 64<<10))
	}
	start := len(f.arena)
	f.arena, f.cost = f.arena[:start+padded], f.cost+padded
	return append(f.arena[start:start:start+len(data)], data...)
}

// readBatches reads a reply's records from q.offset on, until they cost q.maxCost. The rest are fetched again.
//
// A batch that is cut off or fails its checksum also ends the result, and is an error only if nothing came before it.
// It is never skipped, since the broker may send a good copy next time.
func readBatches(reply *partitionReply, q fetchParams) (*fetchResult, error) {
	f := newFetchResult(q.offset, reply.highWatermark)
	f.byID = reply.byID
	aborted := newAbortFilter(reply.aborted)
	for in := (kbin.Reader{Src: reply.batches}); len(in.Src) > 0 && f.cost < q.maxCost; {
		b, err := nextBatch(&in)
		if err != nil && f.next == q.offset {
			f.release()
			return nil, err
		} else if err != nil {
			return f, nil //nolint:nilerr // the next fetch starts at this batch
		}
		if hidden := aborted.hides(&b); b.last >= f.next {
			f.addBatch(&b, hidden, q)
		}
	}
	return f, nil
}

// readErrCost allows a result about 8 unreadable batches or records. Each may have taken long to decompress.
func (q fetchParams) readErrCost() int { return q.maxCost / 8 }

var errFull = errors.New("the fetch result is full")

// addBatch adds the batch's records, and a jump over any that cannot be read. The batch passed its checksum,
// so the producer wrote it that way and fetching it again would not help.
func (f *fetchResult) addBatch(b *recordBatch, hidden bool, q fetchParams) {
	if b.format == 2 { // a legacy message does not say where it starts
		f.skipTo(b.first, b, false)
	}
	read, err := f.addRecords(b, hidden, q)
	if errors.Is(err, errFull) {
		return
	}
	if err != nil && !hidden && f.next <= b.last {
		count := min(max(b.count-read, 1), b.last-f.next+1) // the batch's own count may be wrong
		m := jumpTo(b.last+1, jump{last: noFingerprint, gap: true, unreadable: count})
		m.readErr, m.size, m.epoch = err, len(b.payload), b.epoch
		f.messages, f.next = append(f.messages, m), b.last+1
	}
	if err != nil {
		f.cost += q.readErrCost()
	}
	f.skipTo(b.last+1, b, hidden)
}

// skipTo adds a jump over any offsets before next that have given no record, because compaction removed it. They are
// a gap, unless they lie in a hidden batch. Of a batch that is gone altogether, nothing says whether it was hidden.
func (f *fetchResult) skipTo(next int64, b *recordBatch, hidden bool) {
	if next <= f.next {
		return
	}
	m := jumpTo(next, jump{last: noFingerprint})
	if m.epoch = b.epoch; !hidden {
		m.jump.gap, m.jump.compacted = true, next-f.next
	}
	f.messages, f.next, f.cost = append(f.messages, m), next, f.cost+recordOverhead
}

// addRecords returns how many records it parsed, including those before f.next, which it drops.
func (f *fetchResult) addRecords(b *recordBatch, hidden bool, q fetchParams) (read int64, _ error) {
	plain, err := f.decompressor.decompress(b.attributes.Compression(), b.payload, q.maxBatch)
	if err != nil {
		return 0, err
	}
	for r, err := range b.records(plain) {
		switch {
		case err != nil:
			return read, err
		case r.offset < f.next: // a broker sends the whole batch that holds the requested offset
		case f.cost >= q.maxCost:
			return read, errFull
		default:
			f.skipTo(r.offset, b, hidden)
			f.addRecord(b, &r, hidden, q)
		}
		read++
	}
	return read, nil
}

func (f *fetchResult) addRecord(b *recordBatch, r *rawRecord, hidden bool, q fetchParams) {
	m := message{offset: r.offset, time: r.time, timestamp: r.time, epoch: b.epoch, size: len(r.value), hidden: hidden}
	if b.attributes&logAppendTime != 0 {
		m.timestamp = b.latestTime
	}
	if hidden || m.size > q.maxValue {
		r.value = r.value[:min(m.size, fingerprintBytes)]
	}
	if m.key, m.value = f.clone(r.key), f.clone(r.value); !hidden {
		f.cost += len(r.headers)
		m.headers, m.readErr = r.readHeaders(f.clone)
	}
	if m.readErr != nil {
		f.cost += q.readErrCost()
	}
	f.cost += recordOverhead + headerOverhead*len(m.headers)
	f.messages, f.next = append(f.messages, m), m.offset+1
}

// abortFilter finds the batches of aborted transactions. A broker sends them like any others, with a list of each
// such transaction's producer and first offset. From that offset until the producer's next transaction marker,
// all of its transactional batches are aborted.
type abortFilter struct {
	ahead    []transaction  // those not yet reached, in order
	aborting map[int64]bool // the producers that are inside one
}

func newAbortFilter(aborted []transaction) *abortFilter {
	slices.SortFunc(aborted, func(a, b transaction) int { return cmp.Compare(a.first, b.first) })
	return &abortFilter{ahead: aborted, aborting: map[int64]bool{}}
}

// hides reports whether b is a transaction marker or was aborted. It must see every batch of the reply, in order.
func (a *abortFilter) hides(b *recordBatch) bool {
	for ; len(a.ahead) > 0 && a.ahead[0].first <= b.last; a.ahead = a.ahead[1:] {
		a.aborting[a.ahead[0].producer] = true
	}
	if b.attributes.Control() {
		delete(a.aborting, b.producer)
		return true
	}
	return b.attributes.Transactional() && a.aborting[b.producer]
}
