package ingest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

func TestLateRecordsAreTakenAndNothingIsJoinedAcrossThem(t *testing.T) {
	seqs := []int{0, 1, 2, 6, 7, 8, 3, 4, 5, 4, 9, 10, 7}
	for restartAt := range seqs {
		l := newLogs(t)
		l.sendSeqs(seqs...)
		l.read(0, restartAt)
		duplicates := l.status().Duplicates
		l.restart()
		l.catchUp()
		Same(t, sorted(l.held()), Span(0, 11))
		Same(t, l.joined(), []int64{0, 1, 3, 4, 6, 7, 9})
		if duplicates += l.status().Duplicates; duplicates != 2 {
			t.Errorf("with a restart after %d records there were %d duplicates, want 2", restartAt, duplicates)
		}
	}
}

func TestALateRecordThatIsRejectedStillSeparatesItsNeighbours(t *testing.T) {
	l := newLogs(t)
	l.sendSeqs(0, 1, 3, 4)
	l.send(sent{key: "k", writer: "w", seq: 2, undecodable: true})
	l.catchUp()
	Same(t, l.joined(), []int64{0, 3})
}

func TestHolesAreBoundedAndARecordTooOldToJudgeIsRejected(t *testing.T) {
	const records = 40 * pageHoles
	l := newLogs(t)
	l.send(sent{key: "steady", writer: "steady", stream: 1}, sent{key: "steady", writer: "steady", stream: 1, seq: 2, step: 2})
	for step := range records { // as with one counter for two partitions
		if step != 5 {
			l.send(sent{key: "k", writer: "w", seq: 2 * step, step: step})
		}
	}
	l.catchUp()
	l.restart()
	if marks := len(l.engine.Marks("source/")); marks > sparePages+12 {
		t.Errorf("%d marks, want at most %d", marks, sparePages+12)
	}
	l.send(sent{key: "k", writer: "w", seq: 10, step: 5}, sent{key: "steady", writer: "steady", stream: 1, seq: 1, step: 1})
	l.catchUp()
	l.wantCounts(counters{Rows: 1, Records: 1, Rejected: 1})
	if got := l.status().LastError; !strings.Contains(got, "seq 10 is older than") {
		t.Errorf("the last error is %q", got)
	}
	if joined := len(l.joined()); joined < records-6*pageHoles {
		t.Errorf("%d of %d rows are joined, want all but those whose holes were forgotten", joined, records)
	}
}

func TestALateRecordSeparatesItsNeighboursWhateverElseHasHappened(t *testing.T) {
	late := sent{key: "k", writer: "w", seq: 2, step: 2}
	rejected := late
	rejected.undecodable = true
	restarted := sent{key: "k", writer: "v", step: 100}
	for name, then := range map[string]func(*logs){
		"its actor restarts after it":     func(l *logs) { l.send(late, restarted) },
		"its actor restarts before it":    func(l *logs) { l.send(restarted); l.catchUp(); l.send(late) },
		"it is rejected, then a restart":  func(l *logs) { l.send(rejected, restarted) },
		"a rewind has forgotten its hole": func(l *logs) { l.rewindTo(map[int32]int64{0: 4}); l.restart(); l.send(late) },
		"its writer has been forgotten": func(l *logs) {
			for i := range maxWriters {
				l.send(sent{key: "x", writer: fmt.Sprint(i), undecodable: true})
			}
			l.send(late)
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLogs(t)
			l.sendSeqs(0, 1, 3, 4)
			l.catchUp()
			then(l)
			l.catchUp()
			Same(t, l.joined(), []int64{0, 3})
		})
	}
}

func TestLateRecordsOfAWriterWithManyStreamsTakeLittleMemory(t *testing.T) {
	const streams, late = 5000, 200
	for _, undecodable := range []bool{false, true} {
		l := newLogs(t)
		l.options.bounds = defaultBounds
		l.restart()
		var held []sent
		for i := range streams {
			if r := (sent{key: "k", writer: "w", seq: 2 * i, stream: i, undecodable: undecodable}); i > streams-2*late && i%2 == 0 {
				held = append(held, r)
			} else {
				r.undecodable = false
				l.send(r)
			}
		}
		l.catchUp()
		l.send(held...)
		fuzztest.Within(t, 16<<20, l.catchUp)
		if got := l.status(); got.Records+got.Rejected != streams {
			t.Errorf("status %+v, want %d records", got, streams)
		}
	}
}

func TestRejectionsOfUnknownOrTooManyKeysAreAGapInEveryStream(t *testing.T) {
	for _, keys := range []int{1, maxRejectedKeys + 1} {
		l := newLogs(t)
		l.send(sent{key: "k"})
		for i := range keys {
			l.send(sent{key: fmt.Sprint(i), undecodable: true})
		}
		if keys == 1 {
			l.unread[0][1].ReadErr = fault.Malformed
		}
		l.send(sent{key: "k", step: 1}, sent{key: "k", step: 2})
		l.catchUp()
		Same(t, l.joined(), []int64{1})
		if kept := len(l.source.partition(0).rejectedKeys.values); kept > maxRejectedKeys {
			t.Errorf("%d keys are remembered", kept)
		}
	}
}

// Seqs come in any order, across restarts and refused runs, and are few enough that no hole is forgotten.
func TestWritersAgreeWithASetOfSeqs(t *testing.T) {
	for seed := range uint64(10) {
		random, l, seen := rand.New(rand.NewPCG(seed, 0)), newLogs(t), map[int64]bool{}
		for range 40 {
			for range 50 {
				seq := random.IntN(2000)
				seen[int64(seq)] = true
				l.sendSeqs(seq)
			}
			if l.failToRead(0); random.IntN(4) == 0 {
				l.restart()
			}
			l.catchUp()
		}
		Same(t, sorted(l.held()), slices.Sorted(maps.Keys(seen)))
		if l.joined(); len(l.source.partition(0).writers.pages.values) < 8 {
			t.Errorf("seed %d: no page was split", seed)
		}
	}
}

func TestARestartedActorDoesNotContinueItsStream(t *testing.T) {
	l := newLogs(t)
	l.send(sent{key: "k", writer: "w", seq: 0}, sent{key: "k", writer: "w", seq: 1, step: 1},
		sent{key: "k", writer: "v", seq: 0, step: 7}, sent{key: "k", writer: "v", seq: 1, step: 8})
	l.catchUp()
	Same(t, l.joined(), []int64{0, 7})
}

func TestStreamsAreBoundedAndAForgottenOneHasAGap(t *testing.T) {
	l := newLogs(t)
	l.send(sent{key: "idle", stream: 0}, sent{key: "busy", stream: 1})
	for stream := 2; stream <= maxStreams; stream++ {
		l.send(sent{key: "k", stream: stream})
	}
	l.send(sent{key: "busy", stream: 1, step: 1})
	l.catchUp()
	l.restart()
	if kept := len(l.source.streams.values); kept > maxStreams {
		t.Errorf("%d streams are remembered, want at most %d", kept, maxStreams)
	}
	l.send(sent{key: "idle", stream: 0, step: 5}, sent{key: "busy", stream: 1, step: 2})
	l.catchUp()
	Same(t, l.joined(), []int64{1e6, 1e6 + 1})
}

// producer is an actor with two streams, and some of the habits that real producers have.
type producer struct {
	random                                     *rand.Rand
	name                                       string
	stream                                     int
	keyless, scatters, reorders, spoils, moves bool
	number                                     func(int) int
}

// records returns what reaches Kafka, in that order, and the x of each row that can be stored.
func (p producer) records(clock int64) (firsts, records []sent, xs []int64) {
	home := [2]int32{p.random.Int32N(3), p.random.Int32N(3)}
	steps := [2]int{1, 1}
	for i := range steps { // the first rows, which the test reads at once, as the merge would
		first := sent{key: fmt.Sprint(p.name, i), writer: p.name, seq: i, stream: p.stream + i, number: p.number, partition: home[i], timestamp: clock}
		if p.keyless {
			first.key = ""
		}
		firsts, xs = append(firsts, first), append(xs, int64(first.stream*1e6))
	}
	for seq := range 60 {
		i := p.random.IntN(2)
		clock += p.random.Int64N(400)
		r := sent{key: fmt.Sprint(p.name, i), writer: p.name, seq: 2 + seq, stream: p.stream + i, step: steps[i], rows: 1 + p.random.IntN(3), number: p.number, timestamp: clock}
		if p.scatters && p.random.IntN(3) == 0 || p.moves && seq == 30 {
			home[i] = p.random.Int32N(3)
		}
		if r.partition, steps[i] = home[i], steps[i]+r.rows; p.keyless {
			r.key = ""
		}
		if p.spoils && p.random.IntN(8) == 0 {
			r.undecodable, r.refused = p.random.IntN(2) == 0, true
		} else {
			xs = append(xs, Span(int64(r.stream*1e6+r.step), int64(r.stream*1e6+r.step+r.rows))...)
		}
		records = append(records, r)
	}
	for i := 0; p.reorders && i < 4; i++ {
		from := p.random.IntN(len(records) - 8)
		retried := slices.Clone(records[from : from+1+p.random.IntN(7)])
		if p.random.IntN(2) == 0 { // or else the first try got through as well
			records = slices.Delete(records, from, from+len(retried))
		}
		records = slices.Insert(records, from+p.random.IntN(len(records)-from+1), retried...)
	}
	return firsts, records, xs
}

func TestAnyProducersGiveEachRowOnceAndNoWrongJoin(t *testing.T) {
	whole, troubled := 0, 0
	for seed := range uint64(150) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			random, l := rand.New(rand.NewPCG(seed, 0)), newLogs(t)
			chance := func() bool { return random.IntN(3) == 0 }
			var queues [][]sent
			var all, joinable []int64
			for partition := range int32(3) { // so that rejections are not held back for mending
				l.send(sent{key: "first", stream: 100 + int(partition), partition: partition})
				all = append(all, int64(100+partition)*1e6)
			}
			for i := range 4 {
				p := producer{random, fmt.Sprint("actor", i), 2 * i, chance(), chance(), chance(), chance(), chance(), nil}
				if chance() {
					p.number = []func(int) int{func(step int) int { return step }, func(step int) int { return step % 5 }}[random.IntN(2)]
				}
				firsts, records, xs := p.records(l.clock)
				l.send(firsts...)
				l.catchUp()
				if queues, all = append(queues, records), append(all, xs...); !p.scatters && !p.reorders && !p.spoils && !p.moves && (p.number == nil || p.number(9) == 9) {
					joinable = append(joinable, slices.DeleteFunc(slices.Clone(xs), func(x int64) bool { return !slices.Contains(xs, x+1) })...)
				}
			}
			for len(queues) > 0 {
				i, partition := random.IntN(len(queues)), random.Int32N(3)
				l.send(queues[i][0])
				if queues[i] = queues[i][1:]; len(queues[i]) == 0 {
					queues = slices.Delete(queues, i, i+1)
				}
				switch random.IntN(40) {
				case 0:
					l.restart()
				case 1, 2:
					l.failToRead(partition)
				case 3, 4, 5, 6:
					l.read(partition, random.IntN(30))
				}
			}
			l.catchUp()
			Same(t, sorted(l.held()), sorted(all))
			joined := l.joined()
			for _, x := range joinable {
				if _, found := slices.BinarySearch(joined, x); !found {
					t.Fatalf("row %d of an orderly producer is not joined to the next", x)
				}
			}
			whole, troubled = whole+len(joinable), troubled+len(joined)-len(joinable)
		})
	}
	if whole < 3000 || troubled < 10_000 {
		t.Errorf("orderly producers had %d joins and the others %d, which is too few to show much", whole, troubled)
	}
}

// failToRead has the journal refuse a run, which must leave no trace.
func (l *logs) failToRead(partition int32) {
	l.journal.refuse(fault.OutOfSpace)
	defer l.journal.refuse(nil)
	if entries := l.entries(partition, 20); len(entries) > 0 {
		if _, err := l.source.feedSome(l.t.Context(), entries); err == nil {
			l.t.Fatal("the run was not refused")
		}
	}
}

func TestALateRecordSeparatesRowsInEveryTableOfAGraph(t *testing.T) {
	k := NewTopic(t, 1)
	for _, seq := range []int64{0, 1, 3, 4, 2} {
		k.Send(0, Record("k", fmt.Sprintf(`{"x": %d}`, seq), "writer", "w", "seq", fmt.Sprint(seq)))
	}
	s := newServer(t, episodeTable)
	s.define(graph.Table, "first", episodeTable)
	const row = `{"x": "x", "next_x": "x", "reward": 0, "terminated": false, "truncated": false, "_stream": %d}`
	s.startGraph(k, fmt.Sprintf(`{"inputs": {"x": {"dtype": "int64"}}, "outputs": {}, "nodes": [
		{"id": "a", "op": "append", "table": "first", "in": `+row+`}, {"id": "b", "op": "append", "table": "first", "in": `+row+`},
		{"id": "c", "op": "append", "table": "replay", "in": `+row+`}]}`, 1, 2, 3)).awaitOffsets(5)
	Same(t, s.joined(), []int64{0, 3})
}
