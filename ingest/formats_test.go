package ingest

import (
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/effect"
)

// Version 0.1.0 wrote these bytes, for seqs 6, 8 and 7 of the writer "w" at the offsets 10 to 12.
func TestWhatTheFirstReleaseStoredIsRead(t *testing.T) {
	l := newLogs(t)
	marks := []effect.Mark{
		{Key: "source/actors/0", Value: []byte(`{"next":13,"last":{"offset":12,"sum":952017924},"topic":"rows","epochs":["` + l.source.target.epochs[0] + `"],"original":3,"named":true}`)},
		{Key: "source/actors/0/3f019ce421e750", Value: []byte("\x08\x00\x00\x00\x00\x00\x00\x00\x0b\x00\x00\x00\x00\x00\x00\x00")},
	}
	_, _, err := l.source.target.program().Feed(t.Context(), 1, func(graph.Feeding, int) error { return nil }, func(graph.Feeding) []effect.Mark { return marks })
	Check(err)
	l.restart()
	committed := decodeCommittedOffset(13, "replayring/1:DAAAAAAAAAAEpL44AAAAAFDnIeScAT8ACAAAAAAAAAALAAAAAAAAAA==")
	p, want := l.source.partition(0), broker.Position{Next: 13, Last: broker.Fingerprint{Offset: 12, Sum: 952017924}}
	if p.at != want || committed.Position != want || !p.accepted || l.source.initialPartitions != 3 || fmt.Sprint(committed.writers) != fmt.Sprint(p.writers.recent()) {
		t.Fatalf("got %+v and %+v, with the writers %+v", p.progress, committed, p.writers.recent())
	}
	l.ends[0] = 13
	l.sendSeqs(8, 7, 9)
	l.catchUp()
	l.wantCounts(counters{Rows: 1, Records: 1, Duplicates: 1, Rejected: 1})
}

func TestUnreadRecordsKeepTheirFormat(t *testing.T) {
	l := newLogs(t)
	l.send(sent{key: "k", partition: 26, afterMissing: true, timestamp: 5})
	l.read(26, 2)
	if got := l.engine.Marks("source/actors/unread/"); len(got) != 1 || string(got["source/actors/unread/1a"]) != "\x0a" || fullyRead != 32 {
		t.Errorf("got %q and the flag %d", got, fullyRead)
	}
}

// Data directories and Kafka groups hold these bytes, so later versions must read them.
func TestMarksAndCommitsKeepTheirFormat(t *testing.T) {
	l := newLogs(t)
	l.source.initialPartitions, l.source.serverID = 3, 77
	l.sendSeqs(0, 2)
	l.send(sent{key: "k", undecodable: true})
	l.catchUp()
	tag := crc32.ChecksumIEEE([]byte(l.source.target.epochs[0]))
	anonymous := strings.NewReplacer(l.source.target.epochs[0], "EPOCH", fmt.Sprintf("%x", appendNumbers(nil, int64(tag))), "TABLE")
	marks, got := l.engine.Marks("source/actors/"), ""
	for _, key := range slices.Sorted(maps.Keys(marks)) {
		format := map[bool]string{true: "%s %s\n", false: "%s %x\n"}[marks[key][0] == '{']
		got += anonymous.Replace(fmt.Sprintf(format, key, marks[key]))
	}
	got += l.source.partition(0).offsetToCommit(&committedOffset{Position: nowhere}).metadata() + "\n"
	got += fmt.Sprintf("%x", l.source.storedOffsets().encode())
	if want := `source/actors/0 {"next":3,"last":{"offset":2,"sum":3272411024},"topic":"rows","epochs":["EPOCH"],"original":3,"gaps":{"latest":2,"all":0,"rejection":2}}
source/actors/0/3f019ce421e750 0200000000000000010000000000000004020000
source/actors/0/3f019ce421e750/1 020002TABLE02
source/actors/0/rejected/af63e64c8601fd8a 04
source/actors/history 82c0a8ca9a3a02TABLE00
source/actors/stream/0 00a09d8fc29ce7803fced394d6f6c1a8be110282c0a8ca9a3a000020
replayring/2:{"next":3,"last":{"offset":2,"sum":3272411024},"tenures":[{"server":77,"from":1}]} oJ2PwpzngD8EBAICAg==
00000000000000000300000000000000`; got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
