package kafkatest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"strconv"

	"github.com/segmentio/kafka-go/compress"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Record takes headers as names and values in turn.
func Record(key, value string, headers ...string) *kgo.Record {
	r := &kgo.Record{Value: []byte(value)}
	if key != "" {
		r.Key = []byte(key)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Headers = append(r.Headers, kgo.RecordHeader{Key: headers[i], Value: []byte(headers[i+1])})
	}
	return r
}

// Row returns a JSON record with the one field x.
func Row(x int64, headers ...string) *kgo.Record {
	return Record("", fmt.Sprintf(`{"x": %d}`, x), headers...)
}

// Sequenced returns a Row with the headers writer and seq.
func Sequenced(x int64, writer string, seq int) *kgo.Record {
	return Row(x, "writer", writer, "seq", strconv.Itoa(seq))
}

// Rows returns a record for each x from first to before end.
func Rows(first, end int64) (records []*kgo.Record) {
	for _, x := range Span(first, end) {
		records = append(records, Row(x))
	}
	return records
}

// Span returns the numbers from first to before end.
func Span(first, end int64) (xs []int64) {
	for x := first; x < end; x++ {
		xs = append(xs, x)
	}
	return xs
}

// Header returns the value of a record's header, or "".
func Header(r *kgo.Record, name string) string {
	for _, h := range r.Headers {
		if h.Key == name {
			return string(h.Value)
		}
	}
	return ""
}

// Packed encodes the records of a batch, with their lengths.
func Packed(records ...kmsg.Record) (data []byte) {
	for _, r := range records {
		r.Length = int32(len(r.AppendTo(nil)) - 1)
		data = r.AppendTo(data)
	}
	return data
}

// Sealed encodes a batch with its length and its checksum.
func Sealed(b kmsg.RecordBatch) []byte {
	b.Magic = 2
	data := b.AppendTo(nil)
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[17:], crc32.Checksum(data[21:], crc32.MakeTable(crc32.Castagnoli)))
	return data
}

// Squeezed compresses as a stream, as Java's client does: snappy is framed, and zstd does not give its size.
func Squeezed(codec compress.Compression, data []byte) []byte {
	if codec.Codec() == nil {
		return data
	}
	var out bytes.Buffer
	w := codec.Codec().NewWriter(&out)
	Must(w.Write(data))
	Check(w.Close())
	return out.Bytes()
}

// Batch encodes a record batch that spans first to last, with a row x at each offset x that is kept.
func Batch(first, last int64, kept ...int64) []byte {
	var records []kmsg.Record
	for _, offset := range kept {
		records = append(records, kmsg.Record{OffsetDelta: int32(offset - first), Value: Row(offset).Value})
	}
	return Sealed(kmsg.RecordBatch{FirstOffset: first, LastOffsetDelta: int32(last - first), NumRecords: int32(len(kept)), Records: Packed(records...)})
}
