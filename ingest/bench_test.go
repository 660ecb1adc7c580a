//go:build unix

package ingest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/protocol"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const controlTable = `{"capacity": 1000000, "fields": {
	"obs": {"dtype": "float32", "shape": [17]}, "next_obs": {"dtype": "float32", "shape": [17]},
	"action": {"dtype": "float32", "shape": [6]}, "reward": {"dtype": "float32"},
	"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`

func controlRecord(rows int) []byte {
	field := func(name string, dtype tensor.DType, shape ...int) tensor.Tensor {
		size, _ := tensor.Spec{DType: dtype, Shape: shape}.Size()
		data := make([]byte, size)
		for i := 0; dtype != tensor.Bool && i < size; i++ {
			data[i] = byte(rand.N(256))
		}
		return tensor.Tensor{Name: name, DType: dtype, Shape: shape, Data: data}
	}
	return slices.Concat(tensor.EncodeSafetensors([]tensor.Tensor{
		field("obs", tensor.Float32, rows, 17), field("next_obs", tensor.Float32, rows, 17),
		field("action", tensor.Float32, rows, 6), field("reward", tensor.Float32, rows),
		field("terminated", tensor.Bool, rows), field("truncated", tensor.Bool, rows),
	})...)
}

// turn times some work, and prints the line that `make bench` reads.
func turn(name string, records float64, work func()) time.Duration {
	cpuMicros := func() float64 {
		var usage syscall.Rusage
		Check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e3
	}
	cpu, began := cpuMicros(), time.Now()
	work()
	took := time.Since(began)
	fmt.Printf("turn: %s %.3f µs a record, %.3f of CPU\n", name, 1e6*took.Seconds()/records, (cpuMicros()-cpu)/records)
	return took
}

// defineFull makes the table and fills it, so that no turn pays for touching its pages first.
func (s *server) defineFull(record []byte, rowsEach int) {
	s.define(graph.Table, "replay", controlTable)
	program := Must(s.engine.Program(graph.Table, "replay", "append"))
	request := graph.Request{Inputs: Must(tensor.Decoder{}.Safetensors(record))}
	for rows := 0; rows < 1_000_000; rows += rowsEach {
		Must(program.Run(s.t.Context(), request)).Release()
	}
}

// BenchmarkControlRecords compares appending one partition's safetensors records with only fetching them.
// It uses the broker at KAFKA_BROKERS, or else a fake one in the same process.
func BenchmarkControlRecords(b *testing.B) {
	const records, rowsEach = 8192, 256
	if address := os.Getenv("KAFKA_BROKERS"); address != "" {
		RealBrokers = strings.Split(address, ",")
		defer func() { RealBrokers = nil }()
	}
	k := NewTopic(b, 1)
	value := controlRecord(rowsEach)
	all := make([]*kgo.Record, records)
	for i := range all {
		all[i] = &kgo.Record{Value: value}
	}
	k.Send(0, all...)
	source := sourceOf(k)
	source.Format = formatSafetensors
	s := newServerWithoutJournal(b)

	var fetching, appending time.Duration
	for b.Loop() { // in turns, so that both see the same machine
		s.defineFull(value, rowsEach)
		client := Must(broker.NewClient(source.clientConfig()))
		r := client.NewReader(0, broker.Position{Last: broker.NoFingerprint}, len(value))
		fetching += turn("discarding", records, func() {
			for r.At.Next < records {
				Must(r.Read(b.Context())).Release()
			}
		})
		r.Close()
		client.Close()

		appending += turn("appending", records, func() {
			if got := s.start(source).awaitOffsets(records); got.Rows != records*rowsEach {
				b.Fatalf("status %+v, want every row", got)
			}
		})
		s.stop()
		Check(s.engine.Remove(graph.Table, "replay"))
	}
	total := float64(b.N * records * rowsEach)
	b.ReportMetric(total/fetching.Seconds(), "fetched-rows/s")
	b.ReportMetric(total/appending.Seconds(), "appended-rows/s")
	b.ReportMetric(100*fetching.Seconds()/appending.Seconds(), "%")
}

// BenchmarkStreamsOfARecord feeds records that each hold one step of 4,096 environments, with no broker.
// The rows are tiny, so that following their streams is most of the work.
func BenchmarkStreamsOfARecord(b *testing.B) {
	const n = 4096
	s := newServerWithoutJournal(b)
	s.define(graph.Table, "replay", `{"capacity": 1000000, "episodes": {"reward": "", "truncated": ""}, "fields": {"terminated": {"dtype": "bool"}}}`)
	s.options.CheckOnly = true
	p := s.start(Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"}).sources.byName["actors"].partition(0)
	offset, streams, ends := int64(0), graphtest.Vector("_stream", tensor.Int64, Span(0, n)), graphtest.Vector("terminated", tensor.Bool, make([]bool, n))
	for b.Loop() {
		b.StopTimer()
		steps := graphtest.Vector("_step", tensor.Int64, slices.Repeat([]int64{offset}, n))
		value := slices.Concat(tensor.EncodeSafetensors([]tensor.Tensor{streams, steps, ends})...)
		record := broker.Message{Offset: offset, Timestamp: offset, Key: []byte("actor"), Value: value, Size: len(value),
			Headers: []protocol.Header{{Key: "content-type", Value: []byte("safetensors")}}}
		b.StartTimer()
		p.ingest(b.Context(), []broker.Message{record})
		offset++
	}
	if got := s.status(); got.Rows != offset*n {
		b.Fatalf("status %+v, want every row", got)
	}
}
