package ingest

import (
	"fmt"
	"math"
	"reflect"
	"slices"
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

func TestAServerCountsWhatItLostInAPartitionThatItsBackupNeverRead(t *testing.T) {
	k := NewTopic(t, 1)
	s, other := newServer(t, plainTable), newServer(t, plainTable)
	restored := s.backup()
	readInTurn(k, 0, s, other)
	other.start(groupOf(k)).awaitOffsets(20)
	restored.start(groupOf(k)).awaitOffsets()
	restored.wantCounts(counters{Lost: 10})
}

func TestARenamedSourceGoesOnFromItsGroupsOffsets(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	readInTurn(k, 0, s)
	k.Send(0, Row(10))
	sources := Must(New(s.engine, map[string]Source{"renamed": groupOf(k)}, s.options))
	defer sources.Close()
	Eventually(t, "the new row", func() bool { return slices.Contains(s.held(), 10) }, func() any { return s.held() })
	s.wantRows(Span(0, 11)...)
}

func TestAnEarlierOwnerFollowsARewind(t *testing.T) {
	k := NewTopic(t, 1)
	for x := range 10 {
		k.Send(0, Sequenced(int64(x), "w", x))
	}
	earlier, now := newServer(t, plainTable), newServer(t, queueTable)
	earlier.start(groupOf(k)).awaitOffsets(10)
	earlier.stop()
	earlier.call("clear")
	now.start(groupOf(k)).awaitOffsets(10)
	Check(now.rewind(0))
	now.await("a full queue", func(got status) bool { return got.Rows == 4 })
	now.stop()
	for _, want := range []int64{6, 0} {
		earlier.start(groupOf(k)).awaitOffsets(10)
		earlier.wantCounts(counters{Rows: want, Records: want})
		earlier.stop()
	}
	Same(t, sorted(now.held(), earlier.held()), Span(0, 10))
}

func TestAServerThatLostARewindWithItsLogMakesItAgain(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	readInTurn(k, 0, s)
	restored := s.backup()
	s.start(groupOf(k)).awaitOffsets(10)
	Check(s.rewind(7))
	s.awaitOffsets(10)
	s.stop()
	restored.start(groupOf(k)).await("three rows", func(got status) bool { return got.Rows >= 3 && got.Lag == 0 })
	restored.wantRows(s.held()...)
}

func TestAnOwnerOfTheOldTopicFollowsItsGroupIntoTheNewOne(t *testing.T) {
	k := NewTopic(t, 1)
	old, fresh := newServer(t, plainTable), newServer(t, plainTable)
	readInTurn(k, 0, old, old)
	k.Recreate()
	source := groupOf(k)
	source.Group += "-emptied" // Kafka deletes a group's offsets with their topic
	k.Send(0, Row(20))
	fresh.start(source).awaitOffsets(1)
	fresh.stop()
	k.Send(0, Row(21))
	old.start(source).awaitOffsets(2)
	Same(t, sorted(old.held(), fresh.held()), Span(0, 22))
}

func TestTheNextOwnerRejectsARecordThatIsOlderThanTheCommittedHoles(t *testing.T) {
	k := NewTopic(t, 1)
	for seq := range newestHoles + 2 {
		k.Send(0, Sequenced(0, "w", 2*seq))
	}
	first, second := newServer(t, plainTable), newServer(t, plainTable)
	first.start(groupOf(k)).awaitOffsets(newestHoles + 2)
	first.stop()
	k.Send(0, Sequenced(3, "w", 3), Sequenced(1, "w", 1))
	second.start(groupOf(k)).awaitOffsets(newestHoles + 4)
	second.wantCounts(counters{Rows: 1, Records: 1, Rejected: 1})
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
	again := first.backup()
	first.start(groupOf(k)).awaitOffsets() // beside the next owner
	Same(t, first.joined(), []int64{0, 4})
	first.stop()
	second.stop()
	again.start(groupOf(k)).awaitOffsets(8) // in its place
	Same(t, again.joined(), []int64{0, 4})
	Same(t, second.joined(), []int64{2})
}

func TestACommitFitsKafkasLimitAndKeepsWhatItCan(t *testing.T) {
	for _, c := range []struct{ writers, stride, wantWriters, wantHoles int }{
		{3, 2, 3, newestHoles}, {200, 2, maxCommittedWriters, 2}, {200, math.MaxInt64 / 64, 80, 0},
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
