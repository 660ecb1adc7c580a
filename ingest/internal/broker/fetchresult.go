package broker

import (
	"errors"
	"sync"

	"github.com/twmb/franz-go/pkg/kbin"
)

const (
	// RecordOverhead is the memory that a record is taken to need, beyond its own bytes, until it is committed.
	RecordOverhead = 512
	headerOverhead = 64 // the same for a header
)

// FetchResult is the messages of one fetch, copied out of the broker's reply. They are valid until Release.
type FetchResult struct {
	Messages     []Message
	Next         int64 // the offset to fetch next
	End          int64 // the partition's high watermark
	cost         int   // about the memory that the messages need, in bytes
	byID         bool  // the broker checked the topic's id
	arena        []byte
	decompressor decompressor
}

var fetchResults = sync.Pool{New: func() any { return new(FetchResult) }}

func newFetchResult(next, end int64, messages ...Message) *FetchResult {
	f := fetchResults.Get().(*FetchResult)
	f.Messages, f.Next, f.End, f.cost, f.byID, f.arena = append(f.Messages, messages...), next, end, 0, false, f.arena[:0]
	return f
}

// Release gives up the memory of the result and its messages, for the next fetch.
func (f *FetchResult) Release() {
	clear(f.Messages)
	f.Messages = f.Messages[:0]
	fetchResults.Put(f)
}

// clone copies data into the arena. The copy is aligned for every dtype, so the safetensors decoder needs no second one.
func (f *FetchResult) clone(data []byte) []byte {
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
func readBatches(reply *partitionReply, q fetchParams) (*FetchResult, error) {
	f := newFetchResult(q.offset, reply.highWatermark)
	f.byID = reply.byID
	aborted := newAbortFilter(reply.aborted)
	for in := (kbin.Reader{Src: reply.batches}); len(in.Src) > 0 && f.cost < q.maxCost; {
		b, err := nextBatch(&in)
		if err != nil && f.Next == q.offset {
			f.Release()
			return nil, err
		} else if err != nil {
			return f, nil //nolint:nilerr // the next fetch starts at this batch
		}
		if hidden := aborted.hides(&b); b.last >= f.Next {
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
func (f *FetchResult) addBatch(b *recordBatch, hidden bool, q fetchParams) {
	if b.format == 2 { // a legacy message does not say where it starts
		f.skipTo(b.first, b, false)
	}
	read, err := f.addRecords(b, hidden, q)
	if errors.Is(err, errFull) {
		return
	}
	if err != nil && !hidden && f.Next <= b.last {
		count := min(max(b.count-read, 1), b.last-f.Next+1) // the batch's own count may be wrong
		m := jumpTo(b.last+1, Jump{last: NoFingerprint, Gap: true, Unreadable: count})
		m.ReadErr, m.Size, m.epoch = err, len(b.payload), b.epoch
		f.Messages, f.Next = append(f.Messages, m), b.last+1
	}
	if err != nil {
		f.cost += q.readErrCost()
	}
	f.skipTo(b.last+1, b, hidden)
}

// skipTo adds a jump over any offsets before next that have given no record, because compaction removed it. They are
// a gap, unless they lie in a hidden batch. Of a batch that is gone altogether, nothing says whether it was hidden.
func (f *FetchResult) skipTo(next int64, b *recordBatch, hidden bool) {
	if next <= f.Next {
		return
	}
	m := jumpTo(next, Jump{last: NoFingerprint})
	if m.epoch = b.epoch; !hidden {
		m.Jump.Gap, m.Jump.Compacted = true, next-f.Next
	}
	f.Messages, f.Next, f.cost = append(f.Messages, m), next, f.cost+RecordOverhead
}

// addRecords returns how many records it parsed, including those before f.next, which it drops.
func (f *FetchResult) addRecords(b *recordBatch, hidden bool, q fetchParams) (read int64, _ error) {
	plain, err := f.decompressor.decompress(b.attributes.Compression(), b.payload, q.maxBatch)
	if err != nil {
		return 0, err
	}
	for r, err := range b.records(plain) {
		switch {
		case err != nil:
			return read, err
		case r.offset < f.Next: // a broker sends the whole batch that holds the requested offset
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

func (f *FetchResult) addRecord(b *recordBatch, r *rawRecord, hidden bool, q fetchParams) {
	m := Message{Offset: r.offset, time: r.time, Timestamp: r.time, epoch: b.epoch, Size: len(r.value), Hidden: hidden}
	if b.attributes&logAppendTime != 0 {
		m.Timestamp = b.latestTime
	}
	if hidden || m.Size > q.maxValue {
		r.value = r.value[:min(m.Size, fingerprintBytes)]
	}
	if m.Key, m.Value = f.clone(r.key), f.clone(r.value); !hidden {
		f.cost += len(r.headers)
		m.Headers, m.ReadErr = r.readHeaders(f.clone)
	}
	if m.ReadErr != nil {
		f.cost += q.readErrCost()
	}
	f.cost += RecordOverhead + headerOverhead*len(m.Headers)
	f.Messages, f.Next = append(f.Messages, m), m.Offset+1
}
