package ingest

import (
	"slices"
	"testing"

	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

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
		sound := broker.Message{Key: []byte("k"), Value: []byte(`{"x": -7, "reward": 0, "terminated": false, "truncated": false}`)}
		odd := broker.Message{Key: []byte(key), Value: []byte(value), Headers: []protocol.Header{{Key: name1, Value: []byte(value1)}, {Key: name2, Value: []byte(value2)}}}
		messages := []broker.Message{sound, odd, odd, sound}
		for i, m := range messages {
			messages[i].Offset, messages[i].Size = int64(i), len(m.Value)
		}
		fuzztest.Within(t, 4<<20+400*(len(key)+len(value)+len(value1)+len(value2)), func() { p.ingest(t.Context(), messages) })
		held, c := s.held(), s.status().counters
		if p.at.Next != 4 || c.Records+c.Rejected+c.Duplicates != 4 || c.Rows != int64(len(held)) || c.Records < 2 || c.Records == 2 && c.Rows != 2 ||
			held[0] != -7 || held[len(held)-1] != -7 || c.Records == 3 && c.Duplicates != 1 {
			t.Fatalf("at offset %d with %+v, the table holds %v", p.at.Next, c, held)
		}
		if middle := held[1 : len(held)-1]; c.Records == 4 {
			Same(t, middle[:len(middle)/2], middle[len(middle)/2:])
		}
	})
}

func stepAsSafetensors(text string) string {
	float := func(string) (tensor.DType, error) { return tensor.Float32, nil }
	return string(slices.Concat(tensor.EncodeSafetensors(Must(tensor.Decoder{DTypeOf: float}.JSON([]byte(text))))...))
}

// lonePartition feeds a prioritized table with episodes, and reaches no broker.
func lonePartition(t *testing.T) (*server, *partition) {
	s := &server{t: t, engine: graph.New(graph.Config{Host: host.New(0)})}
	t.Cleanup(func() { graphtest.Close(t, s.engine) })
	Check(s.engine.Resume(&s.journal))
	s.define(graph.Table, "replay", `{"capacity": 2048, "episodes": {}, "sampler": {"kind": "prioritized"}, "fields": {"x": {"dtype": "int64"},
		"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`)
	s.options = Options{Logger: quiet, MaxBody: 4 << 10, CheckOnly: true}
	s.start(Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"})
	return s, s.sources.byName["actors"].partition(0)
}
