package ingest

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
)

const takeGraph = `{"inputs": {"x": {"dtype": "int64"}}, "nodes": [{"id": "put", "op": "append", "table": "replay", "in": {"x": "x"}}], "outputs": {}}`

func (s *server) startGraph(k *Topic, definition string) *server {
	s.define(graph.Graph, "take", definition)
	source := sourceOf(k)
	source.Table, source.Graph = "", "take"
	return s.start(source)
}

func TestEveryFormOfAnAppendIsTaken(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0,
		Record("odd", `{"x": 0}`), Record("", `{"x": [1, 2]}`), Record("", `[{"x": 3}, {"x": 4.0}]`), Record("", "{\"x\": 5}\r\n{\"x\": 6}\r\n"),
		Record("", `{"x": []}`), Record("k", safetensors(7, 8), "Content-Type", "Application/X-Safetensors; v=1"),
		Record("", safetensors(9), "content-type", "safetensors"))
	k.Send(1, Record("", safetensors(10, 11)), Row(12, "content-type", "application/json"), Record("", safetensors(13), "content-type", ""))
	source := sourceOf(k)
	source.Partitions = []int32{0}
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(7)
	s.wantCounts(counters{Rows: 10, Records: 7})
	s.stop()
	source.Partitions, source.Format = []int32{1}, formatSafetensors
	s.start(source).awaitOffsets(3)
	s.wantRows(Span(0, 14)...)
}

func TestARecordMayGiveEachFrameOnce(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Record("k", `{"_frames": [1, 2, 3], "_frame_index": [[0, 1], [1, 2]]}`),
		Record("k", `{"_frames": [9], "_frame_index": [[0, 1]]}`), Record("k", `{"x": [3, 4]}`))
	s := newServer(t, `{"capacity": 8, "fields": {"x": {"dtype": "int64", "shape": [2]}}, "frames": {"fields": ["x"], "stack": 2}}`)
	s.start(sourceOf(k)).awaitOffsets(3)
	s.wantCounts(counters{Rows: 3, Records: 2, Rejected: 1})
	s.wantRows(1, 2, 2, 3, 3, 4)
}

func TestAWholeFetchIsOneRun(t *testing.T) {
	k := NewTopic(t, 1)
	records := Rows(0, 1000)
	records[500] = Record("", "not JSON")
	k.Send(0, records...)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(1000)
	s.stop()
	if s.journal.runs != 1 {
		t.Errorf("%d runs changed the table, want 1", s.journal.runs)
	}
}

func TestBadRecordsAreSkippedAndSentToTheDeadLetterTopic(t *testing.T) {
	bad := []struct {
		record       *kgo.Record
		code, reason string
	}{
		{&kgo.Record{Key: []byte("tombstone")}, "malformed", "no value"},
		{Record("", ""), "malformed", "no value"},
		{Record("k", `{"x": `, "trace", "kept"), "malformed", ""},
		{Record("", "\xff\x00\n"), "malformed", ""},
		{Record("", `{"x": 1}`, "content-type", "application/x-safetensors"), "", ""},
		{Record("", `{"x": 0.5}`), "invalid", `"x"`},
		{Record("", `{"x": 1, "bonus": 2}`), "invalid", "bonus"},
		{Record("", `{"x": [[1, 2]]}`), "invalid", "shape"},
		{Record("", `{"x": 1, "_priority": 1}`), "invalid", "_priority"},
		{Row(1, "writer", "w", "seq", "-1"), "invalid", `seq is "-1"`},
		{Row(1, "writer", "w", "seq", "\x00\x00\x00\x07"), "invalid", "as text"},
		{Row(1, "seq", "1"), "invalid", "without the header writer"},
		{Record("", `{"x": 1}`+strings.Repeat(" ", 2000)), "too_large", "2008 bytes, want at most 1000"},
	}
	k := NewTopic(t, 1)
	dead := k.Sibling("-dead")
	dead.Create(1)
	for i, b := range bad {
		k.Send(0, b.record, Row(int64(i)))
	}
	source := sourceOf(k)
	source.DeadLetterTopic = dead.Name
	s := newServer(t, plainTable)
	s.options.MaxBody = 1000
	n := int64(len(bad))
	s.start(source).awaitOffsets(2 * n)
	s.wantRows(Span(0, n)...)
	s.wantCounts(counters{Rows: n, Records: n, Rejected: n})
	letters := map[string]*kgo.Record{}
	for _, letter := range dead.Receive(len(bad)) {
		letters[Header(letter, "replayring-offset")] = letter
	}
	for i, b := range bad {
		letter := letters[fmt.Sprint(2*i)]
		code, reason := Header(letter, "replayring-code"), Header(letter, "replayring-reason")
		if !strings.Contains(code, b.code) || !strings.Contains(reason, b.reason) || reason == "" {
			t.Errorf("record %d: %s %q, want %s with %q", i, code, reason, b.code, b.reason)
		}
		if string(letter.Key) != string(b.record.Key) || string(letter.Value) != string(b.record.Value) ||
			Header(letter, "trace") != Header(b.record, "trace") || Header(letter, "replayring-topic") != k.Name {
			t.Errorf("record %d: the dead letter is %+v, want a copy of %+v", i, letter, b.record)
		}
	}
}

func TestADeadLetterThatIsTooLargeGoesWithoutItsValue(t *testing.T) {
	k := NewTopic(t, 1)
	dead := k.Sibling("-dead")
	dead.Create(1, "max.message.bytes", "2000")
	k.Send(0, Record("", "a"), Record("", strings.Repeat("b", 5000)), Record("", "c"), Record("", strings.Repeat("d", 200_000)))
	source := sourceOf(k)
	source.DeadLetterTopic = dead.Name
	s := newServer(t, plainTable)
	s.options.MaxBody = 100_000
	s.start(source).await("four rejections", func(got status) bool { return got.Rejected == 4 })
	var got []string
	for _, letter := range dead.Receive(4) {
		got = append(got, string(letter.Value)+Header(letter, "replayring-omitted"))
	}
	if want := "a 5000 c 200000"; strings.Join(got, " ") != want {
		t.Errorf("values and omitted sizes %.20q, want %s", got, want)
	}
}

func TestAMissingDeadLetterTopicDoesNotBlock(t *testing.T) {
	t.Parallel()
	k := NewTopic(t, 1)
	for x := range int64(50) {
		k.Send(0, Record("", `{"x": [[]]}`), Row(x))
	}
	source := sourceOf(k)
	source.DeadLetterTopic = "absent"
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(100)
	s.wantCounts(counters{Rows: 50, Records: 50, Rejected: 50, Undelivered: 50})
}

func TestAFullQueuePausesTheSourceAndLosesNothing(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 10)...)
	s := newServer(t, queueTable).start(sourceOf(k))
	for end := int64(10); end <= 40; end += 10 { // more than it will fetch ahead
		s.await("a pause with the true lag", func(got status) bool { return got.State == paused && got.Lag == end-4 })
		k.Send(0, Rows(end, end+10)...)
	}
	var got []int64
	for range 25 {
		got = append(got, s.take(2)...)
	}
	Same(t, got, Span(0, 50))
	s.awaitOffsets(50)
	s.wantCounts(counters{Rows: 50, Records: 50})
}

func TestARecordThatNoQueueCouldHoldIsRejected(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Record("", `{"x": [1, 2, 3, 4, 5]}`), Row(0))
	s := newServer(t, queueTable).start(sourceOf(k))
	s.awaitOffsets(2)
	s.wantCounts(counters{Rows: 1, Records: 1, Rejected: 1})
}

func TestARateLimitPacesTheSource(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 200)...)
	s := newServer(t, `{"capacity": 1000, "fields": {"x": {"dtype": "int64"}}, "rate_limit": {"samples_per_insert": 1, "tolerance": 10}}`)
	s.start(sourceOf(k))
	awaitPause := func(low, high int64) {
		t.Helper()
		if got := s.await("a pause", func(got status) bool { return got.State == paused && got.Rows >= low }); got.Rows > high {
			t.Fatalf("%d rows went in, want %d to %d", got.Rows, low, high)
		}
	}
	awaitPause(10, 11)
	s.take(50)
	awaitPause(60, 61)
	Check(s.engine.Tune("replay", []byte(`{"rate_limit": null}`)))
	s.awaitOffsets(200)
	s.wantRows(Span(0, 200)...)
}

func TestAFullDiskPausesTheSourceAndLosesNothing(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(0)
	s.journal.refuse(fault.OutOfSpace.Errorf("the disk is full"))
	k.Send(0, Sequenced(0, "w", 0), Sequenced(1, "w", 1))
	s.awaitState(paused, "the disk is full")
	s.journal.refuse(nil)
	s.awaitOffsets(2)
	s.wantRows(0, 1)
}

func TestAGraphSourceRunsOnceForEachRecord(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(1), Row(2), Row(-3), Record("", `{}`), Row(4))
	s := newServer(t, plainTable)
	s.define(graph.Variable, "total", `{"dtype": "int64"}`)
	s.startGraph(k, `{"inputs": {"x": {"dtype": "int64"}}, "outputs": {}, "nodes": [
		{"id": "sum", "op": "assign_add", "variable": "total", "in": ["x"]},
		{"id": "put", "op": "append", "table": "replay", "in": {"x": "sum.new"}},
		{"id": "ok", "op": "gt", "in": ["x", 0]},
		{"id": "sure", "op": "check", "in": ["ok"], "message": "x must be positive"}]}`)
	s.awaitOffsets(5)
	s.wantRows(1, 3, 7)
	s.wantCounts(counters{Rows: 3, Records: 3, Rejected: 2})
}

func TestIgnoredKeysAreNotStored(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Record("", `{"x": 0, "timestamp": "2026-01-01T00:00:00Z", "info": {"lives": [3, null]}}`), Row(1), Record("", `{"x": 2, "other": 1}`))
	source := sourceOf(k)
	source.Ignore = []string{"timestamp", "info"}
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(3)
	s.wantRows(0, 1)
}

func TestMendingTheFormatBringsEveryRecordBack(t *testing.T) {
	for _, grouped := range []bool{false, true} {
		k := NewTopic(t, 1)
		k.Send(0, Row(-1))
		source := map[bool]Source{false: sourceOf(k), true: groupOf(k)}[grouped]
		source.Start = startLatest
		s := newServer(t, plainTable).start(source)
		s.awaitOffsets(1)
		for x := range int64(3) {
			k.Send(0, Record("k", safetensors(x), "writer", "w", "seq", fmt.Sprint(x)))
		}
		s.await("three rejections", func(got status) bool { return got.Rejected == 3 })
		s.awaitState(rejecting, "read as json (a source takes json or safetensors, as its format or")
		s.stop()
		source.Format = formatSafetensors
		s.start(source).awaitOffsets(4)
		s.wantRows(0, 1, 2)
	}
}

func TestOtherFormatsAreToldWhichASourceTakes(t *testing.T) {
	for name, value := range map[string]string{"Schema Registry": "\x00\x00\x00\x00\x07{\"x\": 1}", "msgpack": "\x81\xa1x\x01", "npz": "PK\x03\x04\x2d\x00\x00\x00\x00\x00"} {
		for _, format := range []string{formatJSON, formatSafetensors} {
			s, _ := lonePartition(t)
			_, err := decodeValue(&broker.Message{Value: []byte(value), Size: len(value)}, format, s.sources.byName["actors"].decoder)
			if err == nil || !strings.Contains(err.Error(), "read as "+format+" (a source takes json or safetensors") {
				t.Errorf("%s as %s: %v", name, format, err)
			}
		}
	}
}

func TestASourceIsRejectingUntilItAcceptsARecordAgain(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(0))
	for range rejectingAfter - 1 {
		k.Send(0, Record("", `{"y": 1}`))
	}
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(rejectingAfter)
	k.Send(0, Record("", "{"))
	s.awaitState(rejecting, "offset 10 is rejected")
	k.Send(0, Row(1))
	s.awaitOffsets(rejectingAfter + 2)
}

func TestStatusHasTheDocumentedForm(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(0), Record("", ""))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(2)
	status, _ := s.sources.Status(s.sources.Names()[0])
	want := `{"name":"actors","topic":"T","table":"replay","state":"running","rows":1,"refused":0,"records":1,"rejected":1,"duplicates":0,"lost":0,` +
		`"undelivered":0,"lag":0,"last_error":"topic \"T\" partition 0: offset 1 is rejected: the record has no value",` +
		`"partitions":[{"partition":0,"state":"running","offset":2,"lag":0}]}`
	if got := strings.ReplaceAll(string(Must(json.Marshal(status))), k.Name, "T"); got != want {
		t.Errorf("status\n%s\nwant\n%s", got, want)
	}
	if _, found := s.sources.Status("other"); found {
		t.Error("a source that does not exist has a status")
	}
}
