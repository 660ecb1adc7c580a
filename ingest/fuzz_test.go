package ingest

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/segmentio/kafka-go/compress"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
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
func follow(t *testing.T, batches []byte, q fetchParams) (messages []message) {
	for range 64 {
		var h *fetchResult
		var err error
		fuzztest.Within(t, 48<<20, func() { h, err = readBatches(&partitionReply{batches: batches, aborted: []transaction{{1, 2}}}, q) })
		if err != nil || h.next == q.offset {
			break
		}
		for _, m := range h.messages {
			if m.offset < q.offset || m.offset >= h.next || !elem.Aligned(m.value, 8) || len(m.value) < min(m.size, q.maxValue) && m.jump == nil {
				t.Fatalf("from offset %d to %d: got %+v", q.offset, h.next, m)
			}
			if m.readErr != nil {
				fuzztest.Refused(t, m.readErr)
			}
			q.offset = m.offset + 1
		}
		if h.next < q.offset {
			t.Fatalf("went back from offset %d to %d", q.offset, h.next)
		}
		messages, q.offset = append(messages, h.messages...), h.next
	}
	return messages
}

// FuzzBatches reads any bytes as a partition's log.
func FuzzBatches(f *testing.F) {
	full := packed(kmsg.Record{Key: []byte("k"), Value: []byte("v"), Headers: []kmsg.Header{{Key: "seq", Value: []byte("1")}, {Key: "null"}}}, kmsg.Record{OffsetDelta: 2})
	for _, codec := range append(codecs, compress.None) {
		f.Add(slices.Concat(valuesAt(0, codec, "a", "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"), batch(2, 5, 3)), uint8(1))
		f.Add(sealed(kmsg.RecordBatch{Attributes: int16(codec), LastOffsetDelta: 2, NumRecords: 2, Records: squeezed(codec, full)}), uint8(0))
		f.Add(oldMessage(1, 7, codec, squeezed(codec, slices.Concat(oldMessage(1, 0, 0, []byte("a")), oldMessage(1, 2, 0, nil)))), uint8(6))
	}
	transactional := kmsg.RecordBatch{FirstOffset: 2, Attributes: 0x10, ProducerID: 1, LastOffsetDelta: 2, NumRecords: 2, Records: full}
	marker := kmsg.RecordBatch{FirstOffset: 5, Attributes: 0x30, ProducerID: 1, NumRecords: 1, Records: packed(kmsg.Record{Key: make([]byte, 4)})}
	f.Add(slices.Concat(oldMessage(0, 1, 0, []byte("a")), sealed(transactional), sealed(marker)), uint8(0))
	f.Fuzz(func(t *testing.T, batches []byte, offset uint8) {
		batches = bytes.Clone(batches)
		mend(batches)
		q := fetchParams{offset: int64(offset), maxValue: 32, maxBatch: 128 << 10, maxCost: 1 << 20}
		whole := follow(t, batches, q)
		agreeWithFranz(t, batches, whole)
		q.maxCost = 1
		for i, m := range follow(t, batches, q) { // one at a time
			if i >= len(whole) || m.offset != whole[i].offset || m.fingerprint() != whole[i].fingerprint() || m.hidden != whole[i].hidden {
				t.Fatalf("message %d alone is %+v, unlike that of %+v", i, m, whole)
			}
		}
	})
}

// agreeWithFranz reads the first batch again with another library, if it is of format 2 and not compressed.
func agreeWithFranz(t *testing.T, batches []byte, messages []message) {
	var b kmsg.RecordBatch
	if b.ReadFrom(batches) != nil || b.Magic != 2 || b.Attributes != 0 || len(messages) == 0 || messages[0].readErr != nil {
		return
	}
	var r kmsg.Record
	if m := messages[0]; b.NumRecords > 0 && r.ReadFrom(b.Records) == nil && m.offset == b.FirstOffset && r.OffsetDelta == 0 {
		if !bytes.Equal(m.key, r.Key) || !bytes.Equal(m.value, r.Value) || len(m.headers) != len(r.Headers) || m.time != b.FirstTimestamp+r.TimestampDelta64 {
			t.Fatalf("got %+v, want %+v", m, r)
		}
	}
}

// FuzzRecord sends any record twice, between two sound ones. It must go in whole, or be counted and leave no row.
func FuzzRecord(f *testing.F) {
	const step = `{"x": 1, "reward": 0.5, "terminated": false, "truncated": 0`
	f.Add("k", step+"}", "writer", "w", "seq", "7")
	f.Add("", step+`, "_stream": 5, "_priority": 2}`+"\n"+step+`, "_stream": 6, "_priority": 0}`, "Content-Type", "application/json; charset=utf-8", "", "")
	f.Add("k", `{"x": [1, 2], "reward": [0, 1], "terminated": [0, 1], "truncated": [0, 0]}`, "Writer", "w", "SEQ", "-1")
	f.Add("", step+"}", "seq", "1", "", "")
	f.Add("k", "", "", "", "", "")
	f.Add("k", safetensors(1, 2), "content-type", "safetensors", "", "")
	f.Add("k", stepAsSafetensors(step+"}"), "content-type", "application/x-safetensors", "writer", "w")
	f.Fuzz(func(t *testing.T, key, value, name1, value1, name2, value2 string) {
		s, p := lonePartition(t)
		sound := kmsg.Record{Key: []byte("k"), Value: []byte(`{"x": -7, "reward": 0, "terminated": false, "truncated": false}`)}
		odd := kmsg.Record{Key: []byte(key), Value: []byte(value), Headers: []kmsg.Header{{Key: name1, Value: []byte(value1)}, {Key: name2, Value: []byte(value2)}}}
		records := []kmsg.Record{sound, odd, odd, sound}
		for i := range records {
			records[i].OffsetDelta = int32(i)
		}
		h := resultOf(roomy, sealed(kmsg.RecordBatch{LastOffsetDelta: 3, NumRecords: 4, Records: packed(records...)}))
		defer h.release()
		fuzztest.Within(t, 4<<20+400*(len(key)+len(value)+len(value1)+len(value2)), func() { p.ingest(t.Context(), h.messages) })
		held, c := s.held(), s.status().counters
		if p.at.Next != 4 || c.Records+c.Rejected+c.Duplicates != 4 || c.Rows != int64(len(held)) || c.Records < 2 || c.Records == 2 && c.Rows != 2 ||
			held[0] != -7 || held[len(held)-1] != -7 || c.Records == 3 && c.Duplicates != 1 {
			t.Fatalf("at offset %d with %+v, the table holds %v", p.at.Next, c, held)
		}
		if middle := held[1 : len(held)-1]; c.Records == 4 {
			same(t, middle[:len(middle)/2], middle[len(middle)/2:])
		}
	})
}

func stepAsSafetensors(text string) string {
	float := func(string) (tensor.DType, error) { return tensor.Float32, nil }
	return string(slices.Concat(tensor.EncodeSafetensors(must(tensor.Decoder{DTypeOf: float}.JSON([]byte(text))))...))
}

// lonePartition feeds a prioritized table with episodes, and reaches no broker.
func lonePartition(t *testing.T) (*server, *partition) {
	s := &server{t: t, engine: graph.New(graph.Config{Host: host.New(0)})}
	t.Cleanup(func() { graphtest.Close(t, s.engine) })
	check(s.engine.Resume(&s.journal))
	s.define(graph.Table, "replay", `{"capacity": 2048, "episodes": {}, "sampler": {"kind": "prioritized"}, "fields": {"x": {"dtype": "int64"},
		"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`)
	s.options = Options{Logger: quiet, MaxBody: 4 << 10, CheckOnly: true}
	s.start(Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"})
	return s, s.sources.byName["actors"].partition(0)
}
