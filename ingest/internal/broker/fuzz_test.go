package broker

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/twmb/franz-go/pkg/kmsg"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

// mend gives each batch the checksum that goes with its other bytes, and lets the last one end where the data does.
func mend(data []byte) {
	for len(data) > 21 {
		size := int(binary.BigEndian.Uint32(data[8:]))
		if size < 9 || size > len(data)-12-21 {
			size = len(data) - 12
			binary.BigEndian.PutUint32(data[8:], uint32(size))
		}
		if data[16] == 2 {
			binary.BigEndian.PutUint32(data[17:], crc32.Checksum(data[21:12+size], castagnoli))
		} else {
			binary.BigEndian.PutUint32(data[12:], crc32.ChecksumIEEE(data[16:12+size]))
		}
		data = data[12+size:]
	}
}

// follow fetches from a log of batches until it ends or fails. Every fetch must move on, in order and in bounded memory.
func follow(t *testing.T, batches []byte, q fetchParams) (messages []Message) {
	for range 64 {
		var h *FetchResult
		var err error
		fuzztest.Within(t, 48<<20, func() { h, err = readBatches(&partitionReply{batches: batches, aborted: []transaction{{1, 2}}}, q) })
		if err != nil || h.Next == q.offset {
			break
		}
		for _, m := range h.Messages {
			if m.Offset < q.offset || m.Offset >= h.Next || !elem.Aligned(m.Value, 8) || len(m.Value) < min(m.Size, q.maxValue) && m.Jump == nil {
				t.Fatalf("from offset %d to %d: got %+v", q.offset, h.Next, m)
			}
			if m.ReadErr != nil {
				fuzztest.Refused(t, m.ReadErr)
			}
			q.offset = m.Offset + 1
		}
		if h.Next < q.offset {
			t.Fatalf("went back from offset %d to %d", q.offset, h.Next)
		}
		messages, q.offset = append(messages, h.Messages...), h.Next
	}
	return messages
}

// FuzzBatches reads any bytes as a partition's log.
func FuzzBatches(f *testing.F) {
	full := Packed(kmsg.Record{Key: []byte("k"), Value: []byte("v"), Headers: []kmsg.Header{{Key: "seq", Value: []byte("1")}, {Key: "null"}}}, kmsg.Record{OffsetDelta: 2})
	for _, codec := range append(codecs, compress.None) {
		f.Add(slices.Concat(valuesAt(0, codec, "a", "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"), Batch(2, 5, 3)), uint8(1))
		f.Add(Sealed(kmsg.RecordBatch{Attributes: int16(codec), LastOffsetDelta: 2, NumRecords: 2, Records: Squeezed(codec, full)}), uint8(0))
		f.Add(oldMessage(1, 7, codec, Squeezed(codec, slices.Concat(oldMessage(1, 0, 0, []byte("a")), oldMessage(1, 2, 0, nil)))), uint8(6))
	}
	transactional := kmsg.RecordBatch{FirstOffset: 2, Attributes: 0x10, ProducerID: 1, LastOffsetDelta: 2, NumRecords: 2, Records: full}
	marker := kmsg.RecordBatch{FirstOffset: 5, Attributes: 0x30, ProducerID: 1, NumRecords: 1, Records: Packed(kmsg.Record{Key: make([]byte, 4)})}
	f.Add(slices.Concat(oldMessage(0, 1, 0, []byte("a")), Sealed(transactional), Sealed(marker)), uint8(0))
	f.Fuzz(func(t *testing.T, batches []byte, offset uint8) {
		batches = bytes.Clone(batches)
		mend(batches)
		q := fetchParams{offset: int64(offset), maxValue: 32, maxBatch: 128 << 10, maxCost: 1 << 20}
		whole := follow(t, batches, q)
		agreeWithFranz(t, batches, whole)
		q.maxCost = 1
		for i, m := range follow(t, batches, q) { // one at a time
			if i >= len(whole) || m.Offset != whole[i].Offset || m.fingerprint() != whole[i].fingerprint() || m.Hidden != whole[i].Hidden {
				t.Fatalf("message %d alone is %+v, unlike that of %+v", i, m, whole)
			}
		}
	})
}

// agreeWithFranz reads the first batch again with another library, if it is of format 2 and not compressed.
func agreeWithFranz(t *testing.T, batches []byte, messages []Message) {
	var b kmsg.RecordBatch
	if b.ReadFrom(batches) != nil || b.Magic != 2 || b.Attributes != 0 || len(messages) == 0 || messages[0].ReadErr != nil {
		return
	}
	var r kmsg.Record
	if m := messages[0]; b.NumRecords > 0 && r.ReadFrom(b.Records) == nil && m.Offset == b.FirstOffset && r.OffsetDelta == 0 {
		if !bytes.Equal(m.Key, r.Key) || !bytes.Equal(m.Value, r.Value) || len(m.Headers) != len(r.Headers) || m.time != b.FirstTimestamp+r.TimestampDelta64 {
			t.Fatalf("got %+v, want %+v", m, r)
		}
	}
}
