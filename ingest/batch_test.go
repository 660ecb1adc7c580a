package ingest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

var (
	roomy  = fetchParams{maxValue: 1 << 20, maxBatch: 1 << 20, maxCost: 1 << 22}
	codecs = []compress.Compression{compress.Gzip, compress.Snappy, compress.Lz4, compress.Zstd}
)

func packed(records ...kmsg.Record) (data []byte) {
	for _, r := range records {
		r.Length = int32(len(r.AppendTo(nil)) - 1)
		data = r.AppendTo(data)
	}
	return data
}

// sealed encodes a batch with its length and its checksum.
func sealed(b kmsg.RecordBatch) []byte {
	b.Magic = 2
	data := b.AppendTo(nil)
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[17:], crc32.Checksum(data[21:], castagnoli))
	return data
}

// oldMessage encodes a message in format 0 or 1.
func oldMessage(format int8, offset int64, codec compress.Compression, value []byte) []byte {
	data := (&kmsg.MessageV0{Offset: offset, Attributes: int8(codec), Value: value}).AppendTo(nil)
	if format == 1 {
		data = (&kmsg.MessageV1{Offset: offset, Magic: 1, Attributes: int8(codec), Timestamp: 5, Value: value}).AppendTo(nil)
	}
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[12:], crc32.ChecksumIEEE(data[16:]))
	return data
}

// squeezed compresses as a stream, as Java's client does: snappy is framed, and zstd does not give its size.
func squeezed(codec compress.Compression, data []byte) []byte {
	if codec.Codec() == nil {
		return data
	}
	var out bytes.Buffer
	w := codec.Codec().NewWriter(&out)
	must(w.Write(data))
	check(w.Close())
	return out.Bytes()
}

// valuesAt returns a batch of the values, from an offset on.
func valuesAt(first int64, codec compress.Compression, values ...string) []byte {
	records := make([]kmsg.Record, len(values))
	for i, value := range values {
		records[i] = kmsg.Record{OffsetDelta: int32(i), Value: []byte(value)}
	}
	return sealed(kmsg.RecordBatch{
		FirstOffset: first, Attributes: int16(codec), LastOffsetDelta: int32(len(values) - 1), NumRecords: int32(len(values)),
		Records: squeezed(codec, packed(records...)),
	})
}

func resultOf(q fetchParams, batches ...[]byte) *fetchResult {
	return must(readBatches(&partitionReply{batches: slices.Concat(batches...)}, q))
}

// outline gives each message's offset with its value, or with how many records it refuses and why.
func (h *fetchResult) outline() (text string) {
	for _, m := range h.messages {
		switch {
		case m.jump != nil && m.readErr == nil:
			text += fmt.Sprintf("%d:%d×compacted ", m.offset, m.jump.compacted)
		case m.jump != nil:
			text += fmt.Sprintf("%d:%d×%s ", m.offset, m.jump.unreadable, fault.CodeOf(m.readErr))
		case m.readErr != nil:
			text += fmt.Sprintf("%d:%s ", m.offset, fault.CodeOf(m.readErr))
		default:
			text += fmt.Sprintf("%d:%.3s ", m.offset, m.value)
		}
	}
	return fmt.Sprint(text, "next ", h.next)
}

func wantOutline(t *testing.T, h *fetchResult, want string) {
	t.Helper()
	if got := h.outline(); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestEveryCodecDecompressesUpToTheLimitAndNoFurther(t *testing.T) {
	fits := strings.Repeat("a", roomy.maxBatch-11) // a record adds 11 bytes
	for _, codec := range codecs {
		t.Run(codec.String(), func(t *testing.T) {
			wantOutline(t, resultOf(roomy, valuesAt(0, codec, fits), valuesAt(1, codec, fits+"a"), valuesAt(2, codec, "b")), "0:aaa 1:1×too_large 2:b next 3")
		})
	}
}

func TestWhatABatchClaimsIsNotAllocated(t *testing.T) {
	one := packed(kmsg.Record{Value: []byte("a")})
	manyHeaders := binary.AppendVarint([]byte{0, 0, 0, 1, 1}, 1<<40)
	for name, c := range map[string]struct {
		batch kmsg.RecordBatch
		want  string
	}{
		"records":        {kmsg.RecordBatch{NumRecords: 1<<31 - 1, Records: one}, "0:a 2:2×malformed"},
		"no records":     {kmsg.RecordBatch{NumRecords: -1, Records: one}, "2:1×malformed"},
		"headers":        {kmsg.RecordBatch{NumRecords: 1, Records: append([]byte{byte(2 * len(manyHeaders))}, manyHeaders...)}, "0:too_large 2:2×compacted"},
		"a header":       {kmsg.RecordBatch{NumRecords: 1, Records: []byte{16, 0, 0, 0, 1, 1, 2, 0xfe, 0x7f}}, "0:malformed 2:2×compacted"},
		"a key's size":   {kmsg.RecordBatch{NumRecords: 1, Records: []byte{12, 0, 0, 0, 3, 1, 0}}, "2:1×malformed"},
		"another offset": {kmsg.RecordBatch{NumRecords: 1, Records: packed(kmsg.Record{OffsetDelta: 3})}, "2:1×malformed"},
		"snappy's size":  {kmsg.RecordBatch{NumRecords: 3, Attributes: 2, Records: []byte("\xff\xff\xff\xff\x07")}, "2:3×too_large"},
		"zstd's window":  {kmsg.RecordBatch{NumRecords: 3, Attributes: 4, Records: []byte("\x28\xb5\x2f\xfd\x00\x90")}, "2:3×too_large"},
		"gzip":           {kmsg.RecordBatch{NumRecords: 3, Attributes: 1, Records: one}, "2:3×malformed"},
		"a new codec":    {kmsg.RecordBatch{NumRecords: 3, Attributes: 7, Records: one}, "2:3×malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			c.batch.LastOffsetDelta = 2
			fuzztest.Within(t, 8<<20, func() { wantOutline(t, resultOf(roomy, sealed(c.batch), valuesAt(3, 0, "b")), c.want+" 3:b next 4") })
		})
	}
}

func TestAFullResultLeavesTheRestToTheNextFetch(t *testing.T) {
	log, q := [][]byte{valuesAt(0, compress.Gzip, "a", "b", "c"), valuesAt(3, 0, "d", "e")}, roomy
	q.maxCost = 2 * recordOverhead
	for _, want := range []string{"0:a 1:b next 2", "2:c 3:d next 4", "4:e next 5"} {
		h := resultOf(q, log...)
		wantOutline(t, h, want)
		q.offset = h.next
	}
}

func TestABatchThatFailsItsChecksumIsFetchedAgain(t *testing.T) {
	spoilt := valuesAt(1, 0, "b")
	spoilt[len(spoilt)-2]++
	wantOutline(t, resultOf(roomy, valuesAt(0, 0, "a"), spoilt, valuesAt(2, 0, "c")), "0:a next 1")
	if _, err := readBatches(&partitionReply{batches: spoilt}, roomy); err == nil || !strings.Contains(err.Error(), "offset 1 fails its checksum") {
		t.Errorf("got %v, want an error about the checksum", err)
	}
}

func TestMessagesInTheOldFormatsAreRead(t *testing.T) {
	for format, base := range []int64{10, 0} { // in format 1, inner offsets count from the first
		message := func(offset int64, value string) []byte { return oldMessage(int8(format), offset, 0, []byte(value)) }
		thinned := squeezed(compress.Gzip, slices.Concat(message(base, "b"), message(base+1, "c"), message(base+4, "d")))
		wantOutline(t, resultOf(roomy, message(9, "a"), oldMessage(int8(format), 14, compress.Gzip, thinned)), "8:9×compacted 9:a 10:b 11:c 13:2×compacted 14:d next 15")
	}
}

func TestABatchThatExpandsTooFarIsRejected(t *testing.T) {
	k := newTopic(t, 1)
	letters := k.sibling("-dead")
	letters.create(1)
	k.send(0, row(0))
	k.fake.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		k.fake.DropControl()
		produced := &request.(*kmsg.ProduceRequest).Topics[0].Partitions[0]
		var b kmsg.RecordBatch
		check(b.ReadFrom(produced.Records))
		mebibyte := squeezed(compress.Zstd, make([]byte, 1<<20))
		b.Attributes, b.Records = int16(compress.Zstd), bytes.Repeat(mebibyte, 1024)
		b.NumRecords, b.LastOffsetDelta = 3, 2 // a producer that is given three may split them
		produced.Records = sealed(b)
		return nil, nil, false
	})
	s := newServer(t, plainTable)
	s.options.MaxBody = 1 << 10
	other := *k // its sequence numbers will be wrong afterwards
	other.client = k.connect()
	other.send(0, row(1))
	k.send(0, row(4))
	source := k.source()
	source.DeadLetterTopic = letters.name
	if got := s.start(source).awaitOffsets(5); !strings.Contains(got.LastError, "3 records up to offset 3 are rejected: the batch needs more than") {
		t.Errorf("the last error is %q", got.LastError)
	}
	s.wantRows(0, 4)
	s.wantCounts(counters{Rows: 2, Records: 2, Rejected: 3})
	if letter := letters.receive(1)[0]; header(letter, "replayring-code") != "too_large" || header(letter, "replayring-offset") != "3" {
		t.Errorf("the dead letter has the headers %q", letter.Headers)
	}
}
