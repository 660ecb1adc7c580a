package broker

import (
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"math"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/replayring/replayring/internal/fault"
)

// This file parses Kafka's record batches one record at a time, in memory that does not depend on what a producer
// claims. The libraries' parsers do not do that:
//
//   - kafka-go decompresses without bound, allocates for any count that a batch claims, and drops the last offset
//     of a batch that compaction has thinned.
//   - franz-go's kgo.ProcessFetchPartition allocates all of a batch's records at once, which can take over 150 times
//     its decompressed size. At a malformed record it stops with no error, so the partition would never move on.
//     Its kmsg.Record allocates all the headers before their number can be checked.

const (
	// logAppendTime is set on a batch that the broker timestamped. Compaction may rewrite its records' own
	// timestamps, so their fingerprints use noTimestamp.
	logAppendTime protocol.Attributes = 1 << 3
	noTimestamp                       = -62135596800000 // the zero time.Time, in Unix milliseconds
	maxHeaders                        = 4096
)

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	errTruncated = errors.New("the broker's reply holds no whole batch")
	errMalformed = fault.Malformed.Errorf("the batch's records are not in Kafka's format")
)

// recordBatch is a batch that passed its checksum. Formats 0 and 1 have messages in place of batches,
// and such a legacy message is held as a batch of one record.
type recordBatch struct {
	format           int8
	attributes       protocol.Attributes
	first, last      int64 // the offsets that it spans, though compaction may have removed any of their records
	time, latestTime int64
	producer         int64
	epoch            int32 // of the leader that wrote it
	count            int64
	key              []byte // of a legacy message
	payload          []byte // the records, or a legacy message's value; possibly compressed
}

// nextBatch returns errTruncated if in holds only part of a batch. That is normal at the end of a reply,
// which a broker cuts off at the size limit.
func nextBatch(in *kbin.Reader) (b recordBatch, err error) {
	b.first = in.Int64()
	body := kbin.Reader{Src: in.Span(int(in.Int32()))}
	if !in.Ok() {
		return b, errTruncated
	}
	sum, table := body.Uint32(), crc32.IEEETable // format 2 has the leader's epoch here, and its checksum later
	checked := body.Src
	if b.format = body.Int8(); b.format < 2 {
		b.last, b.count, b.epoch, b.attributes = b.first, 1, noEpoch, protocol.Attributes(body.Int8())&(7|logAppendTime)
		if b.format == 1 {
			b.time = body.Int64()
			b.latestTime = b.time
		}
		b.key, b.payload = nullable(&body, int64(body.Int32())), nullable(&body, int64(body.Int32()))
	} else {
		b.epoch, sum, table = int32(sum), body.Uint32(), castagnoli
		checked = body.Src
		b.attributes, b.last, b.time = protocol.Attributes(body.Int16()), b.first+int64(body.Int32()), body.Int64()
		b.latestTime, b.producer = body.Int64(), body.Int64()
		body.Span(2 + 4) // the producer's epoch and sequence number
		b.count = int64(body.Int32())
		b.payload = body.Src
	}
	switch {
	case b.format < 0 || b.format > 2:
		return b, fmt.Errorf("the batch at offset %d has the format version %d, want 0, 1 or 2", b.first, b.format)
	case !body.Ok() || crc32.Checksum(checked, table) != sum:
		return b, fmt.Errorf("the batch at offset %d fails its checksum", b.first)
	case b.first < 0 || b.last < b.first || b.last == math.MaxInt64:
		return b, fmt.Errorf("a batch claims the offsets from %d to %d", b.first, b.last)
	}
	return b, nil
}

// rawRecord is a record that shares its batch's memory, with its headers not yet parsed.
type rawRecord struct {
	offset, time int64
	key, value   []byte
	headerCount  int64
	headers      []byte
}

// records yields the batch's records, given its decompressed payload. It stops after an error.
func (b *recordBatch) records(plain []byte) iter.Seq2[rawRecord, error] {
	return func(yield func(rawRecord, error) bool) {
		if b.format < 2 {
			b.legacyRecords(plain, yield)
			return
		}
		all := kbin.Reader{Src: plain}
		for range b.count {
			in := kbin.Reader{Src: all.Span(int(all.Varlong()))}
			in.Span(1) // attributes, which are unused
			r := rawRecord{time: b.timestamp(b.time + in.Varlong()), offset: b.first + in.Varlong()}
			r.key, r.value, r.headerCount = nullable(&in, in.Varlong()), nullable(&in, in.Varlong()), in.Varlong()
			if r.headers = in.Src; !in.Ok() || r.offset < b.first || r.offset > b.last {
				yield(r, errMalformed)
				return
			}
			if !yield(r, nil) {
				return
			}
		}
		if len(all.Src) > 0 {
			yield(rawRecord{}, errMalformed)
		}
	}
}

// legacyRecords yields a legacy message or, if it is compressed, the messages inside it. The outer message has the
// true offset of the last inner one, and the inner offsets may be relative. So a first pass finds the last of them.
func (b *recordBatch) legacyRecords(plain []byte, yield func(rawRecord, error) bool) {
	if b.attributes.Compression() == 0 {
		yield(rawRecord{offset: b.first, time: b.timestamp(b.time), key: b.key, value: plain}, nil)
		return
	}
	var last int64
	for in := (kbin.Reader{Src: plain}); len(in.Src) > 0; {
		inner, err := nextBatch(&in)
		if err != nil || inner.format != b.format || inner.attributes.Compression() != 0 || inner.first < last {
			yield(rawRecord{}, errMalformed)
			return
		}
		last = inner.first
	}
	for in := (kbin.Reader{Src: plain}); len(in.Src) > 0; {
		inner, _ := nextBatch(&in)
		if !yield(rawRecord{offset: b.last - last + inner.first, time: b.timestamp(inner.time), key: inner.key, value: inner.payload}, nil) {
			return
		}
	}
}

// timestamp returns the time to fingerprint for a record that carries the given one.
func (b *recordBatch) timestamp(time int64) int64 {
	if b.attributes&logAppendTime != 0 {
		return noTimestamp
	}
	return time
}

// readHeaders parses the headers, and copies each value with clone.
func (r *rawRecord) readHeaders(clone func([]byte) []byte) (headers []protocol.Header, err error) {
	if r.headerCount > maxHeaders {
		return nil, fault.TooLarge.Errorf("the record has %d headers, want at most %d", r.headerCount, maxHeaders)
	}
	in := kbin.Reader{Src: r.headers}
	for i := int64(0); i < r.headerCount && in.Ok(); i++ {
		headers = append(headers, protocol.Header{Key: string(in.Span(int(in.Varlong()))), Value: clone(nullable(&in, in.Varlong()))})
	}
	if !in.Ok() || r.headerCount < 0 {
		return nil, fault.Malformed.Errorf("the record's headers are not in Kafka's format")
	}
	return headers, nil
}

// nullable reads size bytes, or none for the size -1, which means null. kbin's own readers accept any negative size.
func nullable(in *kbin.Reader, size int64) []byte {
	if size == -1 {
		return nil
	}
	return in.Span(int(size))
}
