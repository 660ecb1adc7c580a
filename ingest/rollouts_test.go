package ingest

import (
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

const (
	raggedTable = `{"capacity": 16, "ragged": {"t": {"capacity": 64, "max": 4}},
		"fields": {"x": {"dtype": "int64", "ragged": "t"}, "text": {"dtype": "string"}, "reward": {"dtype": "int64", "late": true}}}`
	groupedFields = `"fields": {"x": {"dtype": "int64"}}`
)

func TestRecordsHoldRaggedRowsStringsAndLateFields(t *testing.T) {
	packed := func(text string) string {
		x, lengths := Must(tensor.ParseLiteral("x", []byte("[4, 5]"), tensor.Int64)), Must(tensor.ParseLiteral("_length.t", []byte("[2]"), tensor.Int64))
		texts := tensor.JoinStrings("text", []string{text})
		return string(slices.Concat(tensor.EncodeSafetensors([]tensor.Tensor{x, lengths, texts.Values, texts.Lengths})...))
	}
	k := NewTopic(t, 1)
	k.Send(0,
		Record("k", `[{"x": [1, 2, 3], "text": "é"}, {"x": [], "text": "NaN", "reward": 7}]`, "version", "not for this table", "epoch", "nor this"),
		Record("k", `{"x": [1, 2, 3, 4, 5], "text": "too long"}`),
		Record("k", packed("\xff"), "content-type", "safetensors"),
		Record("k", packed("b"), "content-type", "safetensors"))
	s := newServer(t, raggedTable).start(sourceOf(k))
	s.awaitOffsets(4)
	s.wantCounts(counters{Rows: 3, Records: 2, Rejected: 2})
	s.rig().Expect("table/replay/scan", "", `{"x": [[1, 2, 3], [], [4, 5]], "text": ["é", "NaN", "b"], "reward": [0, 7, 0], "_has.reward": [false, true, false]}`)
}

func TestAGraphTakesRaggedRecordsEndToEnd(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Record("k", `{"x": [1, 2, 3], "_length.t": [2, 1], "done": [false, true]}`))
	s := newServer(t, `{"capacity": 8, "ragged": {"t": {"capacity": 8}}, "episodes": {"truncated": ""},
		"fields": {"x": {"dtype": "int64", "ragged": "t"}, "terminated": {"dtype": "bool"}}}`)
	const vector = `{"dtype": "int64", "shape": [-1]}`
	s.startGraph(k, `{"inputs": {"x": `+vector+`, "_length.t": `+vector+`, "_stream": `+vector+`, "done": {"dtype": "bool", "shape": [-1]}},
		"nodes": [{"id": "put", "op": "append", "table": "replay", "in": {"x": "x", "_length.t": "_length.t", "_stream": "_stream", "terminated": "done"}}]}`)
	s.awaitOffsets(1)
	s.rig().Expect("table/replay/scan", "", `{"x": [[1, 2], [3]]}`)
}

func TestRowsThatTheirGroupRefusesAreCountedAndNotRejected(t *testing.T) {
	k := NewTopic(t, 1)
	dead := k.Sibling("-dead")
	dead.Create(1)
	s := newServer(t, `{"capacity": 16, "groups": {"size": 2}, `+groupedFields+`}`)
	s.rig().Do("table/replay/expire?below=3", "")
	s.rig().Do("table/replay/open?n=2&version=3", "")
	epoch := s.rig().Timeline("table/replay")
	k.Send(0,
		Record("", `{"x": [0, 1], "_group": [1, 1]}`, "epoch", "0123456789abcdef.1"), // of an earlier table
		Record("", `{"x": [2, 3, 4, 5], "_group": [0, 0, 0, 9]}`, "epoch", epoch, "version", "3"),
		Record("", `{"x": [6, 7]}`, "Version", "5"),
		Record("", `{"x": [8, 9]}`, "version", "2"),     // stale
		Record("", `{"x": [-1, -1], "_group": [1, 1]}`), // perhaps of an earlier table
		Record("", `{"x": [10, 11], "_group": [1, 1]}`, "epoch", epoch),
		Record("", `{"x": [12, 13]}`),
		Record("", `{"x": [14, 15]}`, "version", "v1"),
		Record("", `{"x": [16]}`, "version", "5"))
	source := sourceOf(k)
	source.DeadLetterTopic = dead.Name
	s.start(source).awaitOffsets(9)
	s.wantCounts(counters{Rows: 6, Refused: 6, Records: 5, Rejected: 4})
	s.rig().Expect("table/replay/scan", "", `{"x": [2, 3, 6, 7, 10, 11], "_group": [0, 0, 2, 2, 1, 1], "_version": [3, 3, 5, 5, 3, 3]}`)
	for i, letter := range dead.Receive(4) {
		if reason, want := Header(letter, "replayring-reason"), []string{"no header epoch", "no header version", "header version", "whole groups"}[i]; !strings.Contains(reason, want) {
			t.Errorf("dead letter %d gives the reason %q, want %q", i, reason, want)
		}
	}
}

func TestAGraphsRecordNamesTheEpochOfItsGroups(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, `{"capacity": 16, "groups": {"size": 2}, `+groupedFields+`}`)
	s.rig().Do("table/replay/open", "")
	k.Send(0, Record("", `{"x": -1, "g": 0}`), Record("", `{"x": -2, "g": 0}`, "epoch", "other=0123456789abcdef.1"))
	k.Send(0, Record("", `{"x": 0, "g": 0}`, "epoch", "0123456789abcdef.1"), Record("", `{"x": 1, "g": 0}`, "epoch", "replay="+s.rig().Timeline("table/replay")))
	s.startGraph(k, `{"inputs": {"x": {"dtype": "int64"}, "g": {"dtype": "int64"}},
		"nodes": [{"id": "put", "op": "append", "table": "replay", "in": {"x": "x", "_group": "g"}}]}`).awaitOffsets(4)
	s.wantCounts(counters{Rows: 1, Refused: 1, Records: 2, Rejected: 2})
	s.wantRows(1)
}

func TestAHeldSourceSaysWhyAndLosesNothing(t *testing.T) {
	for reason, table := range map[string]string{
		`"train"`:  `"capacity": 2, "consumers": {"train": {}}`,
		"max_open": `"capacity": 8, "consumers": {"train": {}}, "groups": {"size": 2, "max_open": 1}`,
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			k := NewTopic(t, 1)
			k.Send(0, Record("", `{"x": [0, 1]}`), Record("", `{"x": [2, 3]}`), Record("", `{"x": [4, 5]}`))
			s := newServer(t, `{`+table+`, `+groupedFields+`}`).start(sourceOf(k))
			s.await("a pause for "+reason, func(got status) bool { return got.State == paused && strings.Contains(got.Waiting, reason) })
			var got []int64
			for range 3 {
				got = append(got, s.call("consume", "consumer", "train", "n", "2")["x"]...)
			}
			Same(t, got, Span(0, 6))
			if got := s.awaitOffsets(3); got.Waiting != "" || got.Rejected > 0 {
				t.Errorf("at the end its status is %+v", got)
			}
		})
	}
}

func TestARecordThatConflictsWithAConsumeIsKept(t *testing.T) {
	k := NewTopic(t, 1)
	k.Send(0, Record("", `{"x": [0, 1]}`), Record("", `{"x": [2, 3]}`))
	s := newServer(t, `{"capacity": 3, "consumers": {"train": {}}, `+groupedFields+`}`)
	s.rig().Start("replay", "table/replay/consume?consumer=train&n=3&timeout=1m", "")
	s.start(sourceOf(k)).await("the conflict", func(got status) bool { return strings.Contains(got.LastError, "offset 1 is held back") })
	Same(t, s.call("consume", "consumer", "train", "n", "1")["x"], []int64{0})
	s.awaitOffsets(2)
	s.wantCounts(counters{Rows: 4, Records: 2})
}

func TestASourceRefusesATableThatWouldReadItsRecordsDifferently(t *testing.T) {
	for words, next := range map[string]string{
		`"text" in another form`: strings.Replace(strings.Replace(raggedTable, `"string"`, `"uint8", "ragged": "text"`, 1), `{"t":`, `{"text": {"capacity": 9}, "t":`, 1),
		`may lack "reward"`:      strings.Replace(raggedTable, `, "late": true`, "", 1),
		"groups cannot be added": strings.Replace(raggedTable, `"fields"`, `"groups": {"size": 2}, "fields"`, 1),
	} {
		s := newServer(t, raggedTable)
		s.options.CheckOnly = true
		s.start(Source{Brokers: []string{"127.0.0.1:1"}, Topic: "rows", Table: "replay"})
		saved := newServer(t, next).rig().TakeCheckpoint(nil)
		s.rig().Refused(s.rig().RestoreCheckpoint(saved, graph.RestoreOptions{Replace: true}), fault.Conflict, `source "actors"`, words)
	}
}
