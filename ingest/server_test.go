package ingest

import (
	"context"
	"encoding/binary"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const (
	plainTable = `{"capacity": 100000, "fields": {"x": {"dtype": "int64"}}}`
	queueTable = `{"capacity": 4, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`
)

var quickTiming = timing{
	watch: 20 * time.Millisecond, heartbeat: 20 * time.Millisecond, commit: 20 * time.Millisecond,
	session: time.Minute, handoff: Patience,
}

var quiet = slog.New(slog.DiscardHandler)

func sourceOf(k *Topic) Source { return Source{Brokers: k.Brokers, Topic: k.Name, Table: "replay"} }

func groupOf(k *Topic) Source {
	source := sourceOf(k)
	source.Group = k.GroupName()
	return source
}

// journal lets a test refuse commits, stall syncs and count runs.
type journal struct {
	mu      sync.Mutex
	refusal error
	runs    int
	syncs   sync.RWMutex // a test holds it to stall them
}

func (j *journal) Record(set *effect.Set) (int64, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.refusal == nil && len(set.Changes) > 0 {
		j.runs++
	}
	return int64(j.runs), j.refusal
}

func (j *journal) AwaitDurable(int64) error { return nil }

func (j *journal) Stage() (graph.Stage, error) { return new(graphtest.Journal).Stage() }

func (j *journal) Sync() error {
	j.syncs.RLock()
	defer j.syncs.RUnlock()
	return nil
}

func (j *journal) refuse(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.refusal = err
}

// server is an engine with the table "replay" and the source "actors". Stopping and starting
// it keeps only what the engine holds, as a restart with a data directory does.
type server struct {
	t       testing.TB
	engine  *graph.Engine
	journal journal
	options Options
	sources *Sources
}

func newServer(t testing.TB, table string) *server {
	s := newServerWithoutJournal(t)
	Check(s.engine.Resume(&s.journal))
	s.define(graph.Table, "replay", table)
	return s
}

func newServerWithoutJournal(t testing.TB) *server {
	dev := devicetest.Device(t)
	s := &server{t: t, options: Options{Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), timing: quickTiming}}
	s.engine = graph.New(graph.Config{Host: host.New(1 << 30), Device: func(string) (device.Device, error) { return dev, nil }})
	t.Cleanup(func() { graphtest.Close(t, s.engine) })
	return s
}

func (s *server) define(kind graph.Kind, name, definition string) {
	Must(s.engine.Define(kind, name, []byte(definition)))
}

// start returns once the source is set up, which is before it has reached a broker.
func (s *server) start(source Source) *server {
	sources := Must(New(s.engine, map[string]Source{"actors": source}, s.options))
	s.t.Cleanup(func() { _ = sources.Close() }) // a test that cares calls stop
	s.sources = sources
	return s
}

// ingest decodes and feeds a partition's messages, as its lane and the merge do.
func (p *partition) ingest(ctx context.Context, messages []broker.Message) {
	var entries []*entry
	for _, e := range p.decode(nil, messages) {
		entries = append(entries, &e)
	}
	p.source.feed(ctx, entries)
}

func (s *server) stop() { Check(s.sources.Close()) }

func (s *server) status() status { return s.sources.byName["actors"].status() }

func (s *server) await(what string, holds func(status) bool) (last status) {
	s.t.Helper()
	Eventually(s.t, what, func() bool { last = s.status(); return holds(last) }, func() any { return last })
	return last
}

func (s *server) awaitState(want state, lastError string) {
	s.t.Helper()
	s.await(string(Must(want.MarshalText()))+" "+lastError, func(got status) bool {
		return got.State == want && strings.Contains(got.LastError, lastError)
	})
}

// awaitOffsets waits until the source is running at exactly these offsets.
func (s *server) awaitOffsets(want ...int64) status {
	s.t.Helper()
	return s.await("its offsets", func(got status) bool {
		return got.State == running && slices.EqualFunc(got.Partitions, want, func(p partitionStatus, offset int64) bool { return p.Offset == offset })
	})
}

// call runs a verb of the table, with parameters as names and values in turn, and returns its int64 and bool outputs.
func (s *server) call(verb string, params ...string) map[string][]int64 {
	request := graph.Request{Params: map[string]string{}, Timeout: Patience}
	for i := 0; i < len(params); i += 2 {
		request.Params[params[i]] = params[i+1]
	}
	result := Must(Must(s.engine.Program(graph.Table, "replay", verb)).Run(s.t.Context(), request))
	defer result.Release()
	return int64Columns(result.Outputs)
}

func int64Columns(tensors []tensor.Tensor) map[string][]int64 {
	columns := map[string][]int64{}
	for _, output := range tensors {
		if output.DType == tensor.Int64 {
			columns[output.Name] = unpack(output.Data)
		}
		for i := 0; output.DType == tensor.Bool && i < len(output.Data); i++ {
			columns[output.Name] = append(columns[output.Name], int64(output.Data[i]))
		}
	}
	return columns
}

func (s *server) held() []int64 { return s.call("scan", "n", "100000")["x"] }

func (s *server) take(n int) []int64 { return s.call("sample", "n", strconv.Itoa(n))["x"] }

func (s *server) wantRows(want ...int64) {
	s.t.Helper()
	Same(s.t, s.held(), want)
}

func (s *server) wantCounts(want counters) {
	s.t.Helper()
	if got := s.status().counters; got != want {
		s.t.Errorf("counters %+v, want %+v", got, want)
	}
}

func sorted(lists ...[]int64) []int64 { return slices.Sorted(slices.Values(slices.Concat(lists...))) }

func safetensors(xs ...int64) string {
	data := Must(binary.Append(nil, binary.LittleEndian, xs))
	return string(slices.Concat(tensor.EncodeSafetensors([]tensor.Tensor{{Name: "x", DType: tensor.Int64, Shape: []int{len(xs)}, Data: data}})...))
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
