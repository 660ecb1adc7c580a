package ingest

import (
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func (s *server) rig() *graphtest.Rig { return graphtest.Around(s.t, s.engine) }

func TestASourceKeepsItsOffsetsThroughRestoresAndRestarts(t *testing.T) {
	l := newLogs(t)
	l.sendSeqs(0, 1)
	l.catchUp()
	saved, id := l.rig().TakeCheckpoint(nil), l.source.serverID
	for _, restarts := range []bool{false, true, true} {
		next := l.ends[0]
		l.sendSeqs(int(next), int(next)+1, int(next)+2)
		l.read(0, 1)
		decodedBefore := l.entries(0, 2)
		Check(l.rig().RestoreCheckpoint(saved, graph.RestoreOptions{Replace: true}))
		if restarts {
			l.restart()
			decodedBefore = l.entries(0, 2)
		}
		if at := l.source.partition(0).at.Next; at != next+1 || l.source.serverID != id {
			t.Fatalf("the source is at %d as the server %x, want %d and %x", at, l.source.serverID, next+1, id)
		}
		l.source.feed(t.Context(), decodedBefore)
		l.unread[0] = nil
		if got, want := l.call("scan")["x"], []int64{0, 1, next + 1, next + 2}; !slices.Equal(got, want) {
			t.Fatalf("the table holds %v, want %v", got, want)
		}
		if got, want := l.joined(), []int64{0, next + 1}; !slices.Equal(got, want) {
			t.Fatalf("the rows %v are continued, want %v", got, want)
		}
	}

	l.stop()
	Check(l.engine.Remove(graph.Table, "replay"))
	l.rig().Make("table/replay", episodeTable)
	l.sources = nil
	if l.restart(); l.source.partition(0).at != nowhere {
		t.Errorf("on a new table the source is at %+v", l.source.partition(0).at)
	}
}

func TestASourceRefusesATableThatWouldRejectItsRecords(t *testing.T) {
	const x, note = `"x": {"dtype": "int64"}`, `"note": {"dtype": "int8", "default": 0}`
	table := func(rest string, fields ...string) []*effect.Set {
		r := graphtest.New(t)
		r.Make("table/replay", `{"capacity": 4, `+rest+` "fields": {`+strings.Join(fields, ",")+`}}`)
		return r.TakeCheckpoint(nil)
	}
	const prioritized = `"sampler": {"kind": "prioritized"},`
	for words, next := range map[string][]*effect.Set{
		`may lack "y"`:         table(prioritized, x, note, `"y": {"dtype": "int8"}`),
		`may hold "note"`:      table(prioritized, x),
		`may hold "_priority"`: table("", x, note),
		`not int64 [2]`:        table(prioritized, `"x": {"dtype": "int64", "shape": [2]}`, note),
		"":                     table(prioritized, x, note, `"y": {"dtype": "int8", "default": 1}`),
	} {
		s := newServer(t, `{"capacity": 4, `+prioritized+` "fields": {`+x+`,`+note+`}}`)
		s.options.CheckOnly = true
		source := Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"}
		s.start(source)
		restore := func() error { return s.rig().RestoreCheckpoint(next, graph.RestoreOptions{Replace: true}) }
		if words == "" {
			Check(restore())
			continue
		}
		s.rig().Refused(restore(), fault.Conflict, `source "actors"`, words)
		if ignored, isHeld := strings.CutPrefix(words, "may hold "); isHeld {
			s.stop()
			source.Ignore = []string{strings.Trim(ignored, `"`)}
			s.start(source)
			Check(restore())
		}
	}
}

func TestASourceGoesOnThroughAnAlterWithNoGap(t *testing.T) {
	l := newLogs(t)
	alter := func(patch string) error {
		return l.engine.Copy(t.Context(), graph.CopyRequest{From: "replay", To: "replay", Patch: []byte(patch)})
	}
	l.sendSeqs(0, 1, 2)
	l.read(0, 1)
	decodedBefore := l.entries(0, 2)
	Check(alter(`{"capacity": 5000, "sampler": {"kind": "prioritized"}}`))
	l.source.feed(t.Context(), decodedBefore)
	l.unread[0] = nil
	l.rig().Refused(alter(`{"episodes": null}`), fault.Conflict, `source "actors"`, "episodes")
	l.restart()
	l.sendSeqs(2, 3)
	l.catchUp()
	if got := l.joined(); !slices.Equal(got, []int64{0, 1, 2}) {
		t.Errorf("the rows %v are continued, want all but the last of 4", got)
	}
}
