package ingest

import (
	"fmt"
	"math"
	"reflect"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// backup returns a stopped server that has what s has now.
func (s *server) backup() *server {
	restored := newServerWithoutJournal(s.t)
	Check(s.engine.Dump(s.t.Context(), func() error { return nil }, restored.engine.Replay))
	Check(restored.engine.Resume(&restored.journal))
	return restored
}

// readInTurn has each server read ten more rows of the topic's one partition and stop.
func readInTurn(k *Topic, sent int64, servers ...*server) {
	for _, s := range servers {
		k.Send(0, Rows(sent, sent+10)...)
		sent += 10
		s.start(groupOf(k)).awaitOffsets(sent)
		s.stop()
	}
}

func TestAServerThatLostTheEndOfItsLogReadsItsOwnRecordsAgain(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	readInTurn(k, 0, s)
	restored := s.backup()
	readInTurn(k, 10, s, s)
	restored.start(groupOf(k)).awaitOffsets(30)
	restored.wantRows(Span(0, 30)...)
	restored.wantCounts(counters{Rows: 20, Records: 20})
}

func TestAServerThatLostTheEndOfItsLogCountsWhatItDoesNotReadAgain(t *testing.T) {
	k := NewTopic(t, 1)
	s, other := newServer(t, plainTable), newServer(t, plainTable)
	readInTurn(k, 0, s)
	restored := s.backup()
	readInTurn(k, 10, s, other, s)
	restored.start(groupOf(k)).awaitOffsets(40)
	restored.wantRows(append(Span(0, 10), Span(30, 40)...)...)
	restored.wantCounts(counters{Rows: 10, Records: 10, Lost: 10})
	restored.awaitState(running, "10 records before offset 30 are lost")
}

func TestAServerThatLostTheEndOfItsLogCountsItInPartitionsThatItNoLongerReads(t *testing.T) {
	k := NewTopic(t, 1)
	s, other := newServer(t, plainTable), newServer(t, plainTable)
	readInTurn(k, 0, s)
	restored := s.backup()
	readInTurn(k, 10, s, other)
	other.start(groupOf(k)).awaitOffsets(30)
	for _, lost := range []int64{10, 0} {
		restored.start(groupOf(k)).awaitOffsets()
		restored.wantCounts(counters{Lost: lost})
		restored.stop()
		k.Send(0, Row(-1))
		other.await("its partition", func(got status) bool { return len(got.Partitions) == 1 && got.Lag == 0 && got.Rows == 2-lost/10 })
	}
}

func TestRecordsThatComeLateToTheNextOwnerAreTakenAndNothingIsJoinedAcrossThem(t *testing.T) {
	k := NewTopic(t, 1)
	send := func(seqs ...int64) {
		for _, seq := range seqs {
			k.Send(0, &kgo.Record{Key: []byte("k"), Value: step("", seq).Value, Headers: Sequenced(0, "w", int(seq)).Headers})
		}
	}
	first, second := newServer(t, episodeTable), newServer(t, episodeTable)
	send(0, 1, 4, 5)
	first.start(groupOf(k)).awaitOffsets(4)
	first.stop()
	send(2, 3, 1, 6)
	second.start(groupOf(k)).awaitOffsets(8)
	second.wantCounts(counters{Rows: 3, Records: 3, Duplicates: 1})
	first.start(groupOf(k)).awaitOffsets()
	Same(t, first.joined(), []int64{0, 4})
	Same(t, second.joined(), []int64{2})
}

func TestACommitFitsKafkasLimitAndKeepsWhatItCan(t *testing.T) {
	for _, c := range []struct{ writers, stride, wantWriters, wantHoles int }{
		{3, 2, 3, maxCommittedHoles}, {200, 2, maxCommittedWriters, 2}, {200, math.MaxInt64 / 64, 80, 0},
	} {
		l := newLogs(t)
		for i := range c.writers * 20 {
			l.send(sent{key: "k", writer: fmt.Sprint(i % c.writers), seq: (1 + i/c.writers) * c.stride})
		}
		l.catchUp()
		offset := l.source.partition(0).offsetToCommit(&committedOffset{Position: nowhere})
		text := offset.metadata()
		got := decodeCommittedOffset(offset.Next, text)
		if len(text) > maxMetadata || len(got.writers) < c.wantWriters || len(got.writers[0].holes) < c.wantHoles || !reflect.DeepEqual(got.Tenures, offset.Tenures) {
			t.Fatalf("%+v: %d bytes hold %d writers, the first with %d holes", c, len(text), len(got.writers), len(got.writers[0].holes))
		}
		for i, w := range got.writers {
			if want := offset.writers[i].keeping(len(w.holes)); string(w.appendTo(nil)) != string(want.appendTo(nil)) {
				t.Fatalf("%+v: writer %d is %+v, want %+v", c, i, w, want)
			}
		}
	}
}
