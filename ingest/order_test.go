package ingest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
)

// logs feeds a table with episodes from logs that a test writes, and reaches no broker.
// A row's x is a million times its stream plus its step, so a right link leads from x to x+1.
type logs struct {
	*server
	source *source
	unread map[int32][]broker.Message
	ends   map[int32]int64
	clock  int64
}

const maxStreams, sparePages = 256, 32

func newLogs(t *testing.T) *logs {
	l := &logs{server: newServer(t, strings.Replace(episodeTable, "64", "4000", 1)), unread: map[int32][]broker.Message{}, ends: map[int32]int64{}, clock: 1e12}
	l.options.CheckOnly, l.options.bounds = true, bounds{streams: maxStreams, sparePages: sparePages}
	l.restart()
	return l
}

func (l *logs) restart() {
	if l.sources != nil {
		l.stop()
	}
	l.start(Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"})
	l.source = l.sources.byName["actors"]
	l.source.readsAll.Store(true)
}

// sent is a record of one stream.
type sent struct {
	key, writer  string
	seq          int // used if there is a writer
	stream, step int
	rows         int // 1 if left out
	number       func(step int) int
	undecodable  bool
	refused      bool
	partition    int32
	afterMissing bool
	timestamp    int64 // the next millisecond if left out
}

func (l *logs) send(records ...sent) {
	for _, r := range records {
		var value []byte
		for step := r.step; step < r.step+max(r.rows, 1); step++ {
			value = fmt.Appendf(value, `{"x": %d, "next_x": %[1]d, "reward": 0, "terminated": false, "truncated": false, "_stream": %d`, r.stream*1e6+step, r.stream)
			if r.number != nil {
				value = fmt.Appendf(value, `, "_step": %d`, r.number(step))
			}
			value = append(value, "}\n"...)
		}
		if r.undecodable {
			value = []byte("{")
		} else if r.refused {
			value = []byte(`{"x": 1}`)
		}
		if r.afterMissing {
			l.ends[r.partition]++
			l.unread[r.partition] = append(l.unread[r.partition], broker.JumpToPosition(broker.Position{Next: l.ends[r.partition], Last: broker.NoFingerprint}, broker.Jump{Gap: true}))
		}
		if l.clock++; r.timestamp == 0 {
			r.timestamp = l.clock
		}
		m := broker.Message{Offset: l.ends[r.partition], Timestamp: r.timestamp, Key: []byte(r.key), Value: value, Size: len(value)}
		if r.writer != "" {
			m.Headers = []protocol.Header{{Key: "writer", Value: []byte(r.writer)}, {Key: "seq", Value: []byte(strconv.Itoa(r.seq))}}
		}
		l.unread[r.partition], l.ends[r.partition] = append(l.unread[r.partition], m), m.Offset+1
	}
}

// entries decodes at most n of a partition's unread messages.
func (l *logs) entries(partition int32, n int) (entries []*entry) {
	n = min(n, len(l.unread[partition]))
	decoded := l.source.partition(partition).decode(nil, l.unread[partition][:n])
	for i := range decoded {
		entries = append(entries, &decoded[i])
	}
	return entries
}

func (l *logs) read(partition int32, n int) {
	entries := l.entries(partition, n)
	l.source.feed(l.t.Context(), entries)
	l.unread[partition] = l.unread[partition][len(entries):]
}

func (l *logs) catchUp() {
	for partition := range int32(4) {
		l.read(partition, len(l.unread[partition]))
	}
}

// joined returns the x of each row that another continues, and fails if that is not its successor.
func (s *server) joined() (xs []int64) {
	s.t.Helper()
	stored, last := s.call("scan", "n", "100000", "gaps", "true"), map[int64]int{}
	for i, x := range stored["x"] {
		stream := stored["_stream"][i]
		if before, continues := last[stream]; continues && stored["_gap"][before] == 0 {
			if xs = append(xs, stored["x"][before]); stored["x"][before]+1 != x {
				s.t.Fatalf("row %d is joined to row %d", stored["x"][before], x)
			}
		}
		last[stream] = i
	}
	return sorted(xs)
}

func (l *logs) sendSeqs(seqs ...int) {
	for _, seq := range seqs {
		l.send(sent{key: "k", writer: "w", seq: seq, step: seq})
	}
}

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
	if got := l.status().LastError; !strings.Contains(got, "seq 10 is too far behind") {
		t.Errorf("the last error is %q", got)
	}
	if joined := len(l.joined()); joined < records-6*pageHoles {
		t.Errorf("%d of %d rows are joined, want all but those whose holes were forgotten", joined, records)
	}
}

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
		l.send(sent{step: step, number: func(step int) int { return step }, partition: partition})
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
			sent{stream: 3, step: i, number: func(step int) int { return step }}, sent{stream: 4, step: 2 * i, writer: "v", seq: 2 * i})
	}
	l.catchUp()
	Same(t, l.joined(), []int64{1e6, 1e6 + 1, 2e6, 2e6 + 1, 3e6, 3e6 + 1})
	if got := l.status().LastError; !strings.Contains(got, "have no key") {
		t.Errorf("the last error is %q", got)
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
func (p producer) records(clock int64) (records []sent, xs []int64) {
	home := [2]int32{p.random.Int32N(3), p.random.Int32N(3)}
	var steps [2]int
	for seq := range 60 {
		i := p.random.IntN(2)
		clock += p.random.Int64N(400)
		r := sent{key: fmt.Sprint(p.name, i), writer: p.name, seq: seq, stream: p.stream + i, step: steps[i], rows: 1 + p.random.IntN(3), number: p.number, timestamp: clock}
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
	return records, xs
}

func TestAnyProducersGiveEachRowOnceAndNoWrongJoin(t *testing.T) {
	whole, troubled := 0, 0
	for seed := range uint64(150) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			random, l := rand.New(rand.NewPCG(seed, 0)), newLogs(t)
			l.options.Logger = quiet
			l.restart()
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
				records, xs := p.records(l.clock)
				if queues, all = append(queues, records), append(all, xs...); !p.scatters && !p.reorders && !p.spoils && !p.moves && p.number == nil {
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
