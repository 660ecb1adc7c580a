package ingest

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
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
	l.options.Logger = quiet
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

func counting(step int) int { return step }

// rewindTo does what a rewind does once it has located the offsets.
func (l *logs) rewindTo(offsets map[int32]int64) {
	targets := map[int32]broker.Position{}
	for id, next := range offsets {
		targets[id], l.ends[id] = broker.Position{Next: next, Last: broker.NoFingerprint}, next
	}
	Check(l.source.moveAll(l.t.Context(), targets))
}
