package ingest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
)

const episodeTable = `{"capacity": 64, "episodes": {}, "fields": {"x": {"dtype": "int64"}, "next_x": {"dtype": "int64"},
	"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`

func step(key string, x int64, more ...string) *kgo.Record {
	return Record(key, fmt.Sprintf(`{"x": %d, "next_x": %[1]d, "reward": 0, "terminated": false, "truncated": false%s}`, x, strings.Join(more, "")))
}

func named(key string, x, stream int64) *kgo.Record {
	return step(key, x, fmt.Sprintf(`, "_stream": %d`, stream))
}

// wantLinks checks which row follows which in the table's two-step windows.
func (s *server) wantLinks(want map[int64]int64) {
	s.t.Helper()
	batch := s.call("sample", "n", "4000", "n_step", "2", "seed", "1")
	got := map[int64]int64{}
	for i, x := range batch["x"] {
		if next := batch["next_x"][i]; next != x {
			got[x] = next
		}
	}
	if !maps.Equal(got, want) {
		s.t.Errorf("links %v, want %v", got, want)
	}
}

func TestAStreamIsTheHashOfKeyAndWriter(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, step("a", 0), Record("foo", string(step("", 1).Value), "writer", "bar"), Record("", string(step("", 2).Value), "writer", "a"),
		named("a", 3, 77), step("", 4), named("", 5, 78))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(6)
	s.awaitState(running, "_stream")
	s.wantRows(0, 1, 2, 3, 5)
	a, foobar := uint64(0xaf63dc4c8601ec8c), uint64(0x85944171f73967e8) // FNV's published test vectors
	Same(t, s.call("scan")["_stream"], []int64{int64(a), int64(foobar), int64(a), 77, 78})
}

func TestARejectedRecordIsAGapInItsKeysStreamsAlone(t *testing.T) {
	for name, bad := range map[string]string{"undecodable": "{", "refused by the table": `{"x": 1}`} {
		t.Run(name, func(t *testing.T) {
			k := NewTopic(t, 1)
			k.Send(0, step("a", 0), step("b", 10), named("c", 20, 1), named("c", 30, 2), named("d", 40, 3),
				Record("a", bad), Record("c", bad), Record("", bad),
				step("a", 1), step("b", 11), named("c", 21, 1), named("c", 31, 2), named("d", 41, 3), step("a", 2))
			s := newServer(t, episodeTable).start(sourceOf(k))
			s.awaitOffsets(14)
			s.wantLinks(map[int64]int64{1: 2, 10: 11, 40: 41})
		})
	}
}

func TestRestartsRepeatsAndAbortsAreNoGaps(t *testing.T) {
	k := NewTopic(t, 1)
	once := func(x int64, seq string) *kgo.Record {
		return Record("", string(step("", x).Value), "writer", "w", "seq", seq)
	}
	k.Send(0, once(0, "0"), named("b", 10, 1), once(-1, "0"))
	k.Transactor("a").Open(named("b", -2, 1)).End(kgo.TryAbort)
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(5)
	s.stop()
	k.Send(0, once(1, "9"), named("b", 11, 1))
	s.start(sourceOf(k)).awaitOffsets(7)
	s.wantLinks(map[int64]int64{0: 1, 10: 11})
}

func TestAGapAfterARestartIsExactForStreamsThatKeysName(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, step("a", 0), step("b", 10))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(2)
	s.stop()
	k.Send(0, Record("a", "{"), step("a", 1), step("b", 11))
	s.start(sourceOf(k)).awaitOffsets(5)
	s.wantLinks(map[int64]int64{10: 11})
}

func TestAGapAfterARestartIsExactForStreamsThatRowsName(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, named("a", 0, 1), named("b", 10, 2), Record("b", "{"))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(3)
	s.stop()
	k.Send(0, named("a", 1, 1), named("b", 11, 2), Record("a", "{"), named("a", 2, 1), named("b", 12, 2))
	s.start(sourceOf(k)).awaitOffsets(8)
	s.wantLinks(map[int64]int64{0: 1, 11: 12})
}

func TestARejectedRecordIsAGapInStreamsWhoseKeysVary(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, named("a", 0, 1), Record("b", "{"), named("c", 2, 1), named("d", 3, 1))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(4)
	s.wantLinks(map[int64]int64{2: 3})
}

func TestLostRecordsAreAGapInTheirPartitionsStreams(t *testing.T) {
	for _, restart := range []bool{false, true} {
		k := NewTopic(t, 2)
		k.Send(0, step("a", 0), named("b", 10, 1))
		k.Send(1, step("c", 20))
		s := newServer(t, episodeTable).start(sourceOf(k))
		s.awaitOffsets(2, 1)
		if restart {
			s.stop()
		}
		resume := k.Stall()
		if !restart {
			s.awaitState(retrying, "partition 0")
		}
		k.Send(0, step("a", 1), step("a", 2), named("b", 11, 1))
		k.Expire(0, 3)
		resume()
		if restart {
			s.start(sourceOf(k))
		}
		s.awaitOffsets(5, 1)
		k.Send(1, step("c", 21))
		k.Send(0, step("a", 3))
		s.awaitOffsets(6, 2)
		s.wantLinks(map[int64]int64{2: 3, 20: 21})
	}
}

func TestAStreamThatIsSpreadOverPartitionsIsNeverJoinedWrongly(t *testing.T) {
	for _, key := range []string{"", "a"} {
		k := NewTopic(t, 3)
		for x := range int64(60) {
			k.Send(int32(x/2%3), named(key, x, 7))
		}
		s := newServer(t, episodeTable).start(sourceOf(k))
		s.awaitOffsets(20, 20, 20)
		s.awaitState(running, "same key")
		s.joined()
	}
}

func TestRecordsWithNoKeyAreJoinedOnlyByAServerThatReadsEveryPartition(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, named("", 0, 7), named("", 1, 7))
	all := newServer(t, episodeTable).start(sourceOf(k))
	all.awaitOffsets(2, 0)
	Same(t, all.joined(), []int64{0})
	source := sourceOf(k)
	source.Partitions = []int32{0}
	some := newServer(t, episodeTable).start(source)
	some.awaitOffsets(2)
	Same(t, some.joined(), nil)
}

func TestTwoSourcesDoNotContinueEachOthersStreams(t *testing.T) {
	a := NewTopic(t, 1)
	b := a.Sibling("-b")
	b.Create(1)
	s := newServer(t, episodeTable)
	for _, turns := range [][]int64{{0, 100, 1, 2, 101}, {3, 4}} {
		s.sources = Must(New(s.engine, map[string]Source{"actors": sourceOf(a), "others": sourceOf(b)}, s.options))
		for _, x := range turns {
			[]*Topic{a, b}[x/100].Send(0, step("actor-0", x))
			Eventually(t, "the row", func() bool { return slices.Contains(s.held(), x) }, func() any { return s.held() })
		}
		if got := s.status().LastError; turns[0] == 0 && !strings.Contains(got, `source "others" feeds stream`) {
			t.Errorf("the last error is %q", got)
		}
		s.stop()
	}
	Same(t, s.joined(), []int64{1, 3})
}

func TestAGapThatWasHeldBackSurvivesARebalance(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, step("a", 0))
	s := newServer(t, episodeTable).start(groupOf(k))
	s.awaitOffsets(1, 0)
	s.journal.refuse(fault.OutOfSpace.Errorf("the disk is full"))
	k.Send(0, Record("a", "{"), step("a", 1), step("a", 2))
	s.awaitState(paused, "the disk is full")
	k.Grow(3)
	s.await("a rebalance", func(got status) bool { return len(got.Partitions) == 3 })
	s.journal.refuse(nil)
	s.awaitOffsets(4, 0, 0)
	s.wantLinks(map[int64]int64{1: 2})
}

func TestAnotherTopicDoesNotContinueOldStreams(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, step("a", 0))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(1)
	s.stop()
	other := k.Sibling("-other")
	other.Create(1)
	s.start(sourceOf(other)).awaitOffsets(0)
	s.stop()
	other.Send(0, step("a", 1), step("a", 2))
	s.start(sourceOf(other)).awaitOffsets(2)
	s.wantLinks(map[int64]int64{1: 2})
}

func TestAPartitionThatMovedIsAGap(t *testing.T) {
	k := NewTopic(t, 1)
	here, there := newServer(t, episodeTable), newServer(t, episodeTable)
	for i, s := range []*server{here, here, there, here, here} {
		k.Send(0, step("a", int64(i)))
		s.start(groupOf(k)).awaitOffsets(int64(i + 1))
		s.stop()
	}
	here.wantLinks(map[int64]int64{0: 1, 3: 4})
}

func TestGapsReachTheTablesOfAGraph(t *testing.T) {
	const definition = `{"inputs": {"x": {"dtype": "int64"}, "actor": {"dtype": "int64"}, "_stream": {"dtype": "int64"}},
		"outputs": {}, "nodes": [
		{"id": "maybe", "op": "cond", "if": true, "else": {"nodes": [], "outputs": {}}, "then": {"outputs": {}, "nodes": [
			{"id": "put", "op": "append", "table": "replay",
			 "in": {"x": "x", "next_x": "x", "reward": 0, "terminated": false, "truncated": false, "_stream": %q}}]}}]}`
	for _, operand := range []string{"_stream", "actor"} {
		t.Run(operand, func(t *testing.T) {
			k := NewTopic(t, 1)
			for _, x := range []int64{0, 10, -1, 1, 11, 2} {
				value := fmt.Sprintf(`{"x": %d, "actor": %d}`, x, x/10)
				if x < 0 {
					value = "{"
				}
				k.Send(0, Record(fmt.Sprint(x/10), value))
			}
			s := newServer(t, episodeTable).startGraph(k, fmt.Sprintf(definition, operand))
			s.awaitOffsets(6)
			s.wantLinks(map[int64]int64{1: 2, 10: 11})
		})
	}
}
