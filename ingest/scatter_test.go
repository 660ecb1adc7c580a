package ingest

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
)

func TestAStreamWithNoKeyOnSeveralPartitionsIsJoinedOnlyWithinRecords(t *testing.T) {
	l := newLogs(t)
	for i := range 30 {
		l.send(sent{stream: 0, step: 2 * i, rows: 2, partition: int32(i % 3)})
		l.send(sent{stream: 1, step: i, partition: 1})
	}
	l.read(0, 10)
	l.restart()
	l.catchUp()
	var want []int64
	for i := range int64(30) {
		if i%3 != 0 { // those of the first partition were stored before anything was amiss
			want = append(want, 2*i)
		}
	}
	Same(t, l.joined(), append(want, Span(1e6, 1e6+29)...))
	if got := l.status().LastError; !strings.Contains(got, "stream 0 also comes on another partition") || !strings.Contains(got, "same key") {
		t.Errorf("the last error is %q", got)
	}
}

func TestStepsThatNeverStartAgainKeepAScatteredStreamWhole(t *testing.T) {
	l := newLogs(t)
	for step := range 30 {
		partition := int32(step / 2 % 3)
		l.send(sent{step: step, number: counting, partition: partition})
		l.read(partition, 1)
	}
	Same(t, l.joined(), Span(0, 29))
	if got := l.status().LastError; got != "" {
		t.Errorf("the last error is %q", got)
	}
}

func TestStepsThatStartAgainAreNotTrustedOnSeveralPartitions(t *testing.T) {
	l := newLogs(t)
	for step := range 40 { // each partition gets 0, 1, 2, 3, 0 and so on, but from different episodes
		l.send(sent{step: step, number: func(step int) int { return step % 4 }, partition: int32(step % 5 % 4)})
	}
	l.catchUp()
	Same(t, l.joined(), nil)
}

func TestAKeyThatMovesLosesOnlyTheJoinsOfThatTime(t *testing.T) {
	l := newLogs(t)
	for step := range 100 {
		l.send(sent{key: "k", step: step, timestamp: 1e12 + 500*int64(step), partition: int32(step / 50)})
	}
	l.read(0, 49)
	l.read(1, 2) // ahead of the old partition's last record
	l.catchUp()
	if joined := l.joined(); len(joined) < 85 || !slices.Contains(joined, 0) || !slices.Contains(joined, 98) {
		t.Errorf("the joined rows are %v, want all but a few seconds' worth", joined)
	}
}

func TestRecordsWithNoKeyAreNotJoinedIfOtherServersMayHaveSome(t *testing.T) {
	l := newLogs(t)
	l.source.readsAll.Store(false)
	for i := range 3 {
		l.send(sent{stream: 0, step: 2 * i}, sent{stream: 1, step: i, key: "k"}, sent{stream: 2, step: i, writer: "w", seq: i},
			sent{stream: 3, step: i, number: counting}, sent{stream: 4, step: 2 * i, writer: "v", seq: 2 * i})
	}
	l.catchUp()
	Same(t, l.joined(), []int64{1e6, 1e6 + 1, 2e6, 2e6 + 1, 3e6, 3e6 + 1})
	if got := l.status().LastError; !strings.Contains(got, "have no key") {
		t.Errorf("the last error is %q", got)
	}
}

func TestNoJoinStaysThatOnlyAmbiguousStepsOrKeysVouchedFor(t *testing.T) {
	byTens := func(step int) int { return step % 10 }
	for name, send := range map[string]func(*logs){
		"other servers have every 0": func(l *logs) {
			l.source.readsAll.Store(false)
			for _, step := range []int{3, 14, 21} {
				l.send(sent{step: step, number: byTens})
			}
		},
		"reading starts in an episode": func(l *logs) {
			l.send(sent{step: 3, number: byTens}, sent{step: 10, number: byTens, partition: 1}, sent{step: 14, number: byTens})
		},
		"one record has two episodes": func(l *logs) {
			l.send(sent{step: 8, rows: 4, number: byTens}, sent{step: 15, number: byTens, partition: 1}, sent{step: 22, number: byTens})
		},
		"every record has another key": func(l *logs) {
			l.source.readsAll.Store(false)
			l.send(sent{key: "a"}, sent{key: "b", step: 2}, sent{key: "c", step: 3})
		},
		"a third partition has older records than the second": func(l *logs) {
			for step, partition := range []int32{0, 2, 0, 0, 0, 0, 0, 0, 1} {
				l.send(sent{key: "k", step: step, partition: partition, timestamp: 1e12 + 2000*int64(step)})
			}
		},
		"the timestamps are a little out of order": func(l *logs) {
			l.send(sent{key: "k", step: 0, timestamp: 1e12}, sent{key: "k", step: 2, timestamp: 1e12 + 5000},
				sent{key: "other", stream: 1, timestamp: 1e12 + 6000}, sent{key: "k", step: 1, partition: 1, timestamp: 1e12 + 6000})
		},
		"the one record on another partition is rejected": func(l *logs) {
			l.send(sent{key: "k"}, sent{key: "k", step: 1, partition: 1, refused: true}, sent{key: "k", step: 2})
			l.read(0, 2)
			l.restart()
		},
		"the new partition's next record is much later": func(l *logs) {
			l.send(sent{key: "k", step: 1}, sent{key: "k", step: 0, partition: 1}, sent{key: "k", step: 2, partition: 1, timestamp: 1e12 + 9000})
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLogs(t)
			send(l)
			l.catchUp()
			l.joined()
		})
	}
}

func TestARestartedActorsStepsAreTrustedAgain(t *testing.T) {
	l := newLogs(t)
	for step := range 20 {
		partition := int32(step / 4 % 3)
		l.send(sent{writer: fmt.Sprint(step / 10), seq: step, step: step, number: func(step int) int { return step % 10 }, partition: partition})
		l.failToRead(partition)
		l.read(partition, 1)
	}
	Same(t, l.joined(), append(Span(0, 9), Span(10, 19)...))
}

func TestAnotherWriterContinuesAStreamWhoseStepsCountOn(t *testing.T) {
	l := newLogs(t)
	for step := range 6 {
		l.send(sent{key: "k", writer: fmt.Sprint(step / 2), seq: step % 2, step: step, number: counting})
	}
	l.catchUp()
	Same(t, l.joined(), Span(0, 5))
}

func TestAGraphsStepsAreTrustedOnlyIfEveryTableGetsThem(t *testing.T) {
	for step, want := range map[string][]int64{"": nil, `, "_step": "x"`: {0}} {
		k := NewTopic(t, 2)
		k.Send(0, Row(0), Row(1), Row(3))
		s := newServer(t, episodeTable)
		s.define(graph.Table, "first", episodeTable)
		const row = `{"x": "x", "next_x": "x", "reward": 0, "terminated": false, "truncated": false, "_stream": 1`
		s.startGraph(k, `{"inputs": {"x": {"dtype": "int64"}}, "outputs": {}, "nodes": [
			{"id": "a", "op": "append", "table": "first", "in": `+row+`, "_step": "x"}},
			{"id": "b", "op": "append", "table": "replay", "in": `+row+step+`}}]}`).awaitOffsets(3, 0)
		k.Send(1, Row(2))
		s.awaitOffsets(3, 1)
		Same(t, s.joined(), want)
	}
}

func TestAnotherProducersClockDoesNotWidenTheDoubtAboutAMove(t *testing.T) {
	l := newLogs(t)
	now := time.Now().UnixMilli()
	l.send(sent{key: "other", stream: 1, timestamp: now + 86_400_000})
	l.catchUp()
	if latest := l.source.history().latest(); latest > time.Now().UnixMilli()+milestoneMillis {
		t.Errorf("the history reaches %d ms into the future", latest-now)
	}
}

func TestTheHistoryIsBoundedAndNeverPointsPastARecord(t *testing.T) {
	l := newLogs(t)
	for step := range 500 {
		l.send(sent{key: "k", step: step, timestamp: 1e12 + 1000*int64(step)})
	}
	l.failToRead(0)
	if len(l.source.history()) > 0 {
		t.Error("a refused run has left milestones")
	}
	l.catchUp()
	h := l.source.history()
	for step := range int64(500) {
		if id := h.before(1e12 + 1000*step)[0].ID; len(h) > maxMilestones || id > step || step > 470 && id != step {
			t.Fatalf("with %d milestones, the point before row %d is at %d", len(h), step, id)
		}
	}
}

func TestRefillingAfterARewindGivesTheSameJoins(t *testing.T) {
	for name, record := range map[string]func(step int) sent{
		"a key that moved":    func(step int) sent { return sent{key: "k", partition: int32(min(step/20, 1))} },
		"numbered, with none": func(step int) sent { return sent{number: counting, partition: int32(step % 2)} },
	} {
		l := newLogs(t)
		var joins [2][]int64
		for i := range joins {
			l.call("clear")
			l.rewindTo(map[int32]int64{0: 0, 1: 0})
			for step := range 100 {
				r := record(step)
				r.step, r.timestamp = step, 1e12+500*int64(step)
				l.send(r)
				l.catchUp()
			}
			joins[i] = l.joined()
		}
		if len(joins[0]) < 85 || !slices.Equal(joins[0], joins[1]) {
			t.Errorf("%s: %d joins at first, and then %d", name, len(joins[0]), len(joins[1]))
		}
	}
}
