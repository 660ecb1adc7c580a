package ingest

import (
	"strings"
	"testing"

	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

// at returns the timestamp of a step, for steps that are two seconds apart.
func at(step int) int64 { return 1e12 + 2000*int64(step) }

func TestAStreamWithNoKeyIsNotJoinedAcrossARejectedRecordOnAnotherPartition(t *testing.T) {
	l := newLogs(t)
	l.send(sent{}, sent{step: 1, partition: 1, undecodable: true}, sent{step: 2})
	l.catchUp()
	Same(t, l.joined(), nil)
}

func TestAStreamWithNoKeyIsNotJoinedAcrossRecordsThatAnotherPartitionHasLost(t *testing.T) {
	for readFirst := range 4 { // how many of its records are read before the loss is known
		l := newLogs(t)
		for _, step := range []int{0, 2, 4, 8, 9, 10} {
			l.send(sent{step: step, timestamp: at(step)})
		}
		l.send(sent{key: "k", stream: 1, partition: 1, afterMissing: true, timestamp: at(6)})
		l.read(0, readFirst)
		l.failToRead(1)
		l.read(1, 1)
		l.restart()
		l.read(0, 3-readFirst)
		l.read(1, 1)
		l.restart()
		l.catchUp()
		Same(t, l.joined(), []int64{8, 9})
	}
}

func TestRecordsThatAnotherPartitionHasLostLeaveOtherStreamsWhole(t *testing.T) {
	l := newLogs(t)
	for step := range 4 {
		l.send(sent{key: "k", step: step}, sent{stream: 1, step: step, number: counting}, sent{stream: 2, step: step, writer: "w", seq: step})
		l.send(sent{key: "other", stream: 3, step: 2 * step, partition: 1, afterMissing: true})
		l.catchUp()
	}
	Same(t, l.joined(), []int64{0, 1, 2, 1e6, 1e6 + 1, 1e6 + 2, 2e6, 2e6 + 1, 2e6 + 2})
}

func TestAStreamWithNoKeyIsJoinedAtOnceAfterItsOwnPartitionsLoss(t *testing.T) {
	l := newLogs(t)
	l.send(sent{}, sent{step: 1}, sent{step: 5, afterMissing: true}, sent{step: 6})
	l.catchUp()
	Same(t, l.joined(), []int64{0, 5})
}

func TestAStreamWithNoKeyIsNotJoinedBeforeAnotherPartitionsLogBegins(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, named("", 0, 7), named("", 2, 7))
	k.Send(1, named("", 1, 7))
	k.Expire(1, 1)
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(2, 1)
	Same(t, s.joined(), nil)
	if got := s.status().LastError; !strings.Contains(got, "no key") {
		t.Errorf("the last error is %q", got)
	}
}

func TestAStreamWithNoKeyIsSeparatedOnceAPartitionIsLeftToOthers(t *testing.T) {
	k := NewTopic(t, 2)
	k.Send(0, named("", 0, 7), named("", 2, 7), named("k", 10, 8), named("k", 11, 8))
	s := newServer(t, episodeTable).start(sourceOf(k))
	s.awaitOffsets(4, 0)
	s.stop()
	k.Send(1, named("", 1, 7))
	source := sourceOf(k)
	source.Partitions = []int32{0}
	s.start(source).awaitOffsets(4)
	Same(t, s.joined(), []int64{10})
}

func TestAStreamWithNoKeyStaysWholeWhenItsServerGainsAPartition(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, named("", 0, 7), named("", 1, 7))
	s := newServer(t, episodeTable).start(groupOf(k))
	s.awaitOffsets(2)
	k.Grow(2)
	s.awaitOffsets(2, 0)
	k.Send(0, named("", 2, 7))
	s.awaitOffsets(3, 0)
	Same(t, s.joined(), []int64{0, 1})
}
