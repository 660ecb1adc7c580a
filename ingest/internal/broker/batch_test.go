package broker

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

var (
	roomy  = fetchParams{maxValue: 1 << 20, maxBatch: 1 << 20, maxCost: 1 << 22}
	codecs = []compress.Compression{compress.Gzip, compress.Snappy, compress.Lz4, compress.Zstd}
)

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

// valuesAt returns a batch of the values, from an offset on.
func valuesAt(first int64, codec compress.Compression, values ...string) []byte {
	records := make([]kmsg.Record, len(values))
	for i, value := range values {
		records[i] = kmsg.Record{OffsetDelta: int32(i), Value: []byte(value)}
	}
	return Sealed(kmsg.RecordBatch{
		FirstOffset: first, Attributes: int16(codec), LastOffsetDelta: int32(len(values) - 1), NumRecords: int32(len(values)),
		Records: Squeezed(codec, Packed(records...)),
	})
}

func resultOf(q fetchParams, batches ...[]byte) *FetchResult {
	return Must(readBatches(&partitionReply{batches: slices.Concat(batches...)}, q))
}

// outline gives each message's offset with its value, or with how many records it refuses and why.
func (h *FetchResult) outline() (text string) {
	for _, m := range h.Messages {
		switch {
		case m.Jump != nil && m.ReadErr == nil:
			text += fmt.Sprintf("%d:%d×compacted ", m.Offset, m.Jump.Compacted)
		case m.Jump != nil:
			text += fmt.Sprintf("%d:%d×%s ", m.Offset, m.Jump.Unreadable, fault.CodeOf(m.ReadErr))
		case m.ReadErr != nil:
			text += fmt.Sprintf("%d:%s ", m.Offset, fault.CodeOf(m.ReadErr))
		default:
			text += fmt.Sprintf("%d:%.3s ", m.Offset, m.Value)
		}
	}
	return fmt.Sprint(text, "next ", h.Next)
}

func wantOutline(t *testing.T, h *FetchResult, want string) {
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
	one := Packed(kmsg.Record{Value: []byte("a")})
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
		"another offset": {kmsg.RecordBatch{NumRecords: 1, Records: Packed(kmsg.Record{OffsetDelta: 3})}, "2:1×malformed"},
		"snappy's size":  {kmsg.RecordBatch{NumRecords: 3, Attributes: 2, Records: []byte("\xff\xff\xff\xff\x07")}, "2:3×too_large"},
		"zstd's window":  {kmsg.RecordBatch{NumRecords: 3, Attributes: 4, Records: []byte("\x28\xb5\x2f\xfd\x00\x90")}, "2:3×too_large"},
		"gzip":           {kmsg.RecordBatch{NumRecords: 3, Attributes: 1, Records: one}, "2:3×malformed"},
		"a new codec":    {kmsg.RecordBatch{NumRecords: 3, Attributes: 7, Records: one}, "2:3×malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			c.batch.LastOffsetDelta = 2
			fuzztest.Within(t, 8<<20, func() { wantOutline(t, resultOf(roomy, Sealed(c.batch), valuesAt(3, 0, "b")), c.want+" 3:b next 4") })
		})
	}
}

func TestAFullResultLeavesTheRestToTheNextFetch(t *testing.T) {
	log, q := [][]byte{valuesAt(0, compress.Gzip, "a", "b", "c"), valuesAt(3, 0, "d", "e")}, roomy
	q.maxCost = 2 * RecordOverhead
	for _, want := range []string{"0:a 1:b next 2", "2:c 3:d next 4", "4:e next 5"} {
		h := resultOf(q, log...)
		wantOutline(t, h, want)
		q.offset = h.Next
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
		thinned := Squeezed(compress.Gzip, slices.Concat(message(base, "b"), message(base+1, "c"), message(base+4, "d")))
		wantOutline(t, resultOf(roomy, message(9, "a"), oldMessage(int8(format), 14, compress.Gzip, thinned)), "8:9×compacted 9:a 10:b 11:c 13:2×compacted 14:d next 15")
	}
}

func TestTimesCountInAFingerprintUnlessTheBrokerSetsThem(t *testing.T) {
	for attributes, wantSame := range map[protocol.Attributes]bool{0: false, logAppendTime: true} {
		h := resultOf(roomy, Sealed(kmsg.RecordBatch{
			Attributes: int16(attributes), LastOffsetDelta: 1, NumRecords: 2, Records: Packed(kmsg.Record{}, kmsg.Record{OffsetDelta: 1, TimestampDelta: 1}),
		}))
		if got := h.Messages[0].fingerprint().Sum == h.Messages[1].fingerprint().Sum; got != wantSame {
			t.Errorf("attributes %d: same sums %v, want %v", attributes, got, wantSame)
		}
	}
}

func TestOffsetsMissingFromMarkersAndAbortedBatchesAreNoGap(t *testing.T) {
	const transactional, control = 0x10, 0x20
	thinned := Sealed(kmsg.RecordBatch{
		FirstOffset: 1, Attributes: transactional, ProducerID: 7, LastOffsetDelta: 2, NumRecords: 1, Records: Packed(kmsg.Record{OffsetDelta: 1}),
	})
	emptyMarker := Sealed(kmsg.RecordBatch{FirstOffset: 4, Attributes: transactional | control, ProducerID: 7})
	log := slices.Concat(Batch(0, 0, 0), thinned, emptyMarker, Batch(5, 5, 5), Batch(7, 9, 7))
	var gaps []int64
	for _, m := range Must(readBatches(&partitionReply{batches: log, aborted: []transaction{{7, 1}}}, roomy)).Messages {
		if m.Jump != nil && m.Jump.Gap {
			gaps = append(gaps, m.Offset, m.Jump.Compacted)
		}
	}
	Same(t, gaps, []int64{6, 1, 9, 2})
}
