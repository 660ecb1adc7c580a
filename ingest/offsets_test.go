package ingest

import (
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
)

func TestARestartResumesInsideABatch(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 12)...)
	s := newServer(t, queueTable)
	var got []int64
	for range 3 {
		s.start(sourceOf(k)).await("a full queue", func(got status) bool { return got.Rows == 4 })
		s.stop()
		got = append(got, s.take(4)...)
	}
	Same(t, got, Span(0, 12))
}

func TestLatestAppliesOnlyToTheFirstStart(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(-1))
	source := sourceOf(k)
	source.Start = startLatest
	s := newServer(t, plainTable).start(source)
	s.awaitOffsets(1)
	s.stop()
	k.Grow(2)
	k.Send(0, Row(0))
	k.Send(1, Row(1))
	s.start(source).awaitOffsets(2, 1)
	k.Grow(3)
	k.Send(2, Row(2))
	s.awaitOffsets(2, 1, 1)
	Same(t, sorted(s.held()), Span(0, 3))
}

func TestRecordsLostToRetentionAreCounted(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 3)...)
	k.Expire(0, 1)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(3)
	s.wantCounts(counters{Rows: 2, Records: 2}) // what had gone before the first start was never owed
	s.stop()
	k.Send(0, Rows(3, 10)...)
	k.Expire(0, 8)
	s.start(sourceOf(k)).awaitOffsets(10)
	s.awaitState(running, "5 records before offset")
	s.wantCounts(counters{Rows: 2, Records: 2, Lost: 5})
	s.wantRows(1, 2, 8, 9)
}

func TestARecreatedTopicStopsTheSource(t *testing.T) {
	for _, c := range []struct {
		name    string
		size    int64
		stopped bool
	}{{"shorter", 2, true}, {"as long", 3, true}, {"longer", 9, true}, {"while running", 9, false}} {
		t.Run(c.name, func(t *testing.T) {
			k := NewTopic(t, 1)
			k.Send(0, Rows(0, 3)...)
			s := newServer(t, plainTable).start(sourceOf(k))
			s.awaitOffsets(3)
			if c.stopped {
				s.stop()
			}
			k.Recreate()
			k.Send(0, Rows(100, 100+c.size)...)
			if c.stopped {
				s.start(sourceOf(k))
			}
			s.awaitState(failed, "deleted and made again")
			s.stop()
			s.wantRows(0, 1, 2)

			renamed := Must(New(s.engine, map[string]Source{"renamed": sourceOf(k)}, s.options))
			defer renamed.Close()
			Eventually(t, "the new topic's rows", func() bool { return len(s.held()) == 3+int(c.size) }, func() any { return s.held() })
		})
	}
}

// recreatedAfterThreeRows returns a topic that was made again, and a stopped server that holds rows 0 to 2 of the old one.
func recreatedAfterThreeRows(t *testing.T) (*Topic, *server) {
	t.Helper()
	k := NewTopic(t, 1)
	k.Send(0, Rows(0, 3)...)
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(3)
	s.stop()
	k.Recreate()
	return k, s
}

func TestATopicThatIsRecreatedEmptyAndThenFillsIsNoticed(t *testing.T) {
	for name, unreplicated := range map[string]int{"between two fetches": 0, "ahead of its high watermark": 2} {
		t.Run(name, func(t *testing.T) {
			k, s := recreatedAfterThreeRows(t)
			fill := sync.OnceFunc(func() { k.Send(0, Rows(100, 109)...) })
			k.Fake.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
				k.Fake.KeepControl()
				if unreplicated--; unreplicated >= 0 {
					response := request.ResponseKind().(*kmsg.FetchResponse)
					response.Topics = []kmsg.FetchResponseTopic{{Topic: k.Name, Partitions: []kmsg.FetchResponseTopicPartition{{HighWatermark: 0}}}}
					return response, nil, true
				}
				if request.(*kmsg.FetchRequest).Topics[0].Partitions[0].FetchOffset == 3 {
					k.Fake.SleepControl(fill)
				}
				return nil, nil, false
			})
			s.start(sourceOf(k))
			s.awaitState(failed, "deleted and made again")
			s.wantRows(0, 1, 2)
		})
	}
}

func TestOffsetsAreNotUsedForAnotherTopic(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Sequenced(0, "w", 5), Row(1))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(2)
	s.stop()
	other := k.Sibling("-other")
	other.Create(1)
	s.start(sourceOf(other)).awaitOffsets(0)
	s.stop()
	other.Send(0, Sequenced(2, "w", 0), Row(3), Row(4))
	s.start(sourceOf(other)).awaitOffsets(3)
	s.wantRows(0, 1, 2, 3, 4)
}

func TestATableMadeAgainIsFilledAgain(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Sequenced(0, "w", 0), Row(1))
	viaGraph := sourceOf(k)
	viaGraph.Table, viaGraph.Graph = "", "take"
	s := newServer(t, plainTable)
	for _, source := range []Source{sourceOf(k), viaGraph, viaGraph, sourceOf(k)} {
		s.define(graph.Graph, "take", takeGraph)
		s.start(source).awaitOffsets(2)
		s.wantRows(0, 1)
		s.stop()
		Check(errors.Join(s.engine.Remove(graph.Graph, "take"), s.engine.Remove(graph.Table, "replay")))
		s.define(graph.Table, "replay", plainTable)
	}
}

func TestOffsetsSurviveAChangeOfRouteToTheSameTable(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Row(0))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(1)
	s.stop()
	k.Send(0, Row(1))
	s.startGraph(k, takeGraph).awaitOffsets(2)
	s.wantRows(0, 1)
}

func TestASourceKeepsItsTableFromRemoval(t *testing.T) {
	s := newServer(t, plainTable).start(sourceOf(NewTopic(t, 1)))
	if err := s.engine.Remove(graph.Table, "replay"); !errors.Is(err, fault.Conflict) || !strings.Contains(err.Error(), `source "actors"`) {
		t.Errorf("removal gave %v, want a conflict that names the source", err)
	}
	s.stop()
	Check(s.engine.Remove(graph.Table, "replay"))
}

func TestRepeatsAreDroppedApartInEachPartition(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, Sequenced(0, "a", 0), Sequenced(-1, "a", 0), Sequenced(1, "a", 7), Sequenced(-2, "a", 7), Sequenced(2, "b", 3))
	k.Send(1, Sequenced(3, "a", 1), Row(4, "writer", "a"), Row(5, "writer", "a"))
	s := newServer(t, plainTable).start(sourceOf(k))
	s.awaitOffsets(5, 3)
	s.wantCounts(counters{Rows: 6, Records: 6, Duplicates: 2})
	s.stop()
	k.Send(0, Sequenced(-3, "a", 7), Row(-4, "Writer", "b", "SEQ", "3"), Sequenced(6, "a", 8))
	s.start(sourceOf(k)).awaitOffsets(8, 3)
	Same(t, sorted(s.held()), Span(0, 7))
}

func TestSeqsOfRecordsThatWereHeldBackAreNotRemembered(t *testing.T) {
	k := NewTopic(t, 1)
	for x := range 7 {
		k.Send(0, Sequenced(int64(x), "w", x))
	}
	s := newServer(t, queueTable).start(sourceOf(k))
	s.await("a full queue", func(got status) bool { return got.Rows == 4 })
	s.stop()
	s.take(4)
	s.start(sourceOf(k)).awaitOffsets(7)
	s.wantRows(4, 5, 6)
}

func TestTheLongestIdleWritersAreForgotten(t *testing.T) {
	k := NewTopic(t, 1)
	var records []*kgo.Record
	for i := range 2 * maxWriters {
		records = append(records, Sequenced(0, strconv.Itoa(i), 0))
		if i%64 == 0 {
			records = append(records, Sequenced(0, "busy", i/64))
		}
	}
	k.Send(0, records...)
	s := newServer(t, plainTable).start(sourceOf(k))
	end := int64(len(records))
	s.awaitOffsets(end)
	s.stop()
	if marks := len(s.engine.Marks("source/")); marks > maxWriters+1 {
		t.Errorf("%d marks, want at most %d", marks, maxWriters+1)
	}
	k.Send(0, Sequenced(-1, "busy", 0), Sequenced(-2, strconv.Itoa(2*maxWriters-1), 0), Sequenced(1, "0", 0))
	s.start(sourceOf(k)).awaitOffsets(end + 3)
	Same(t, s.held()[end:], []int64{1})
}
