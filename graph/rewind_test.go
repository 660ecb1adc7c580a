package graph_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const (
	numberTable = `{"capacity": 1000, "fields": {"x": {"dtype": "int64"}}}`
	// pairTable has one window for each row that continues another.
	pairTable = `{"capacity": 100, "fields": {"terminated": {"dtype": "bool"}}, "episodes": {"truncated": ""}, "sequence": {"length": 2}}`
	move      = `{"terminated": false, "_stream": 1}`
)

// life is an engine from one start-up on.
type life struct {
	*graphtest.Rig
	t       *testing.T
	journal *graphtest.Journal
}

func startFrom(t *testing.T, backup ...*effect.Set) life {
	r := graphtest.New(t)
	return life{r, t, r.Restore(backup...)}
}

func (l life) restart() life { return startFrom(l.t, l.journal.Sets...) }

func (l life) restartFromDump() life {
	var dump graphtest.Journal
	l.Check(l.Dump(context.Background(), func() error { return nil }, dump.Keep))
	return startFrom(l.t, dump.Sets...)
}

func (l life) expectJoins(table string, want int) {
	l.t.Helper()
	l.Match(l.Info("table/"+table), fmt.Sprintf(`{"ready": %d}`, want))
}

func TestLostIDsTouchNoNewRows(t *testing.T) {
	first := startFrom(t)
	first.Make("table/t", `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "prioritized"}}`)
	first.Do("table/t/append", `{"x": [0]}`)
	l := first.restart()
	first.Do("table/t/append", `{"x": [1]}`)
	old := first.Timeline("table/t")
	l.Expect("table/t/append", `{"x": [11]}`, `{"_id": [1]}`)
	for _, l := range []life{l, l.restart(), l.restartFromDump()} {
		l.Expect("table/t/update?epoch="+old, `{"_id": [0, 1], "x": [7, 7]}`, `{"_found": [true, false]}`)
		l.Do("table/t/sample?n=1&epoch="+old, `{"_id": [0, 1], "_priority": [5, 5]}`)
		l.Expect("table/t/remove?epoch="+old, `{"_id": [1]}`, `{"_found": [false]}`)
		l.Expect("table/t/get?epoch="+l.Timeline("table/t"), `{"_id": [0, 1]}`, `{"x": [7, 11], "_priority": [5, 1]}`)
	}
	epoch, _, _ := strings.Cut(old, ".")
	l.Expect("table/t/get?epoch="+epoch, `{"_id": [0, 1]}`, `{"_found": [true, true]}`)
	l.Expect("table/t/get?epoch="+epoch+".abc", `{"_id": [0, 1]}`, `{"_found": [false, false]}`)
	l.Refuse("table/t/get?epoch="+epoch+".xyz", `{"_id": [0]}`, fault.Invalid, "timeline")
	l.Refuse("table/t/get?epoch=abc.0", `{"_id": [0]}`, fault.Conflict)
}

func TestIDsOutliveManyRestarts(t *testing.T) {
	l := startFrom(t)
	l.Make("table/t", numberTable)
	var timelines []string
	for range 258 {
		l.Do("table/t/append", `{"x": 0}`)
		timelines = append(timelines, l.Timeline("table/t"))
		l = l.restartFromDump()
	}
	l.Expect("table/t/get?epoch="+timelines[0], `{"_id": [0]}`, `{"_found": [false]}`)
	l.Expect("table/t/get?epoch="+timelines[1], `{"_id": [0, 1, 2]}`, `{"_found": [true, true, false]}`)
	l.Expect("table/t/get?epoch="+timelines[257], `{"_id": [257]}`, `{"_found": [true]}`)
}

func TestARefusedAppendBeginsNoTimeline(t *testing.T) {
	l := startFrom(t)
	l.Make("table/t", numberTable)
	l = l.restart()
	old := l.Timeline("table/t")
	l.journal.Refusal = fault.OutOfSpace
	l.Refuse("table/t/append", `{"x": 0}`, fault.OutOfSpace)
	if l.journal.Refusal = nil; l.Timeline("table/t") != old {
		t.Error("the timeline has changed")
	}
	l.Do("table/t/append", `{"x": 0}`)
	l.restart().Expect("table/t/get?epoch="+old, `{"_id": [0]}`, `{"_found": [false]}`)
}

func TestALostVersionIsNotTakenForANewOne(t *testing.T) {
	first := startFrom(t)
	first.Make("variable/v", `{"dtype": "int64"}`)
	first.Do("variable/v/assign", `{"value": 1}`)
	l := first.restart()
	first.Expect("variable/v/assign", `{"value": 2}`, `{"_version": 2}`)
	old := "&epoch=" + first.Timeline("variable/v")
	l.Refuse("variable/v/get?after=1"+old, "", fault.NotReady)
	l.Expect("variable/v/get?after=2"+old, "", `{"value": 1}`)
	l.Expect("variable/v/assign?if_version=1"+old, `{"value": 12}`, `{"_version": 2}`)
	l.Expect("variable/v/get?after=2"+old, "", `{"value": 12}`)
	l.Refuse("variable/v/assign?if_version=2"+old, `{"value": 3}`, fault.Aborted, "lost")
	l.Refuse("variable/v/get?after=2&epoch="+l.Timeline("variable/v"), "", fault.NotReady)
}

func TestAGraphSparesNewRowsFromLostIDs(t *testing.T) {
	first := startFrom(t)
	first.Make("table/t", numberTable)
	first.Make("table/u", numberTable)
	first.Make("graph/g", `{"inputs": {"ids": {"dtype": "int64", "shape": [-1]}, "picks": {"dtype": "int64", "shape": [-1]}}, "nodes": [
		{"id": "new", "op": "append", "table": "t", "in": {"x": [11, 12]}},
		{"id": "last", "op": "take", "in": ["new._id", "picks"]},
		{"id": "both", "op": "concat", "in": ["ids", "last"]},
		{"id": "next", "op": "add", "in": ["last", 1]},
		{"id": "loop", "op": "while", "state": {"a": "last", "b": "ids"},
			"test": {"outputs": {"continue": false}}, "body": {"outputs": {"a": "loop.b", "b": "loop.b"}}},
		{"id": "choice", "op": "cond", "if": true, "then": {"outputs": {"a": "last"}}, "else": {"outputs": {"a": [-1]}}},
		{"id": "other", "op": "get", "table": "u", "in": {"_id": "loop.a"}},
		{"id": "given", "op": "get", "table": "t", "in": {"_id": "ids"}},
		{"id": "own", "op": "get", "table": "t", "in": {"_id": "new._id"}},
		{"id": "mixed", "op": "get", "table": "t", "in": {"_id": "both"}}],
		"outputs": {"given": "given._found", "own": "own._found", "mixed": "mixed._found",
			"last": "last", "both": "both", "next": "next", "chosen": "choice.a"}}`)
	first.Do("table/t/append", `{"x": 0}`)
	l := first.restart()
	if got, want := string(l.Info("graph/g")["ids"]), `{"inputs":{"ids":["u","t"]},"outputs":{"chosen":"t","last":"t"}}`; got != want {
		t.Errorf("the ids are %s, want %s", got, want)
	}
	const inputs = `{"ids": [0, 1], "picks": [1]}`
	l.Expect("graph/g/run?epoch.t="+first.Timeline("table/t"), inputs, `{"given": [true, false], "own": [true, true], "mixed": [true, false, true]}`)
	l.Expect("graph/g/run?epoch.t="+l.Timeline("table/t"), inputs, `{"given": [true, true]}`)
	l.Refuse("graph/g/run?epoch.u=abc", inputs, fault.Conflict, `table "u"`)
	l.Refuse("graph/g/run?epoch.v=abc", inputs, fault.Invalid, "epoch.v")

	p, err := l.Program(graph.Graph, "g", "run")
	if want := "t=" + l.Timeline("table/t") + ",u=" + l.Timeline("table/u"); err != nil || p.Timeline() != want {
		t.Errorf("the timelines are %s (%v), want %s", p.Timeline(), err, want)
	}
	if was, is := string(first.Info("graph/g")["epoch"]), string(l.Info("graph/g")["epoch"]); was != is {
		t.Errorf("a restart changed the graph's epoch from %s to %s", was, is)
	}
}

// twoStreams returns a life with one row in each of two tables, after the requests 0 and 1 of writer w.
func twoStreams(t *testing.T) life {
	l := startFrom(t)
	for seq, table := range []string{"table/t", "table/u"} {
		l.Make(table, pairTable)
		l.Do(fmt.Sprint(table, "/append?writer=w&seq=", seq), move)
	}
	return l
}

func TestASignOfARewindEndsTheRestoredStreams(t *testing.T) {
	for query, joins := range map[string]int{
		"": 1, "writer=w&seq=2": 1, "writer=new&seq=0": 1, "writer=new&seq=0&after=w:1": 1,
		"writer=w&seq=3": 0, "writer=new&seq=1": 0, "writer=new&seq=0&after=w:2": 0, "after=new:0": 0,
	} {
		t.Run(query, func(t *testing.T) {
			l := twoStreams(t).restart()
			l.Do("table/t/append?"+query, move)
			l = l.restart()
			l.Do("table/t/append", move)
			l.Do("table/u/append", move)
			l.expectJoins("t", joins+1)
			l.expectJoins("u", joins)
		})
	}
}

func TestARewindSparesStreamsThatHaveGoneOn(t *testing.T) {
	l := twoStreams(t).restart()
	l.Do("table/t/append?writer=w&seq=2", move)
	l.Do("table/u/append?writer=w&seq=9", move) // only a writer's first request is a sign
	l.Do("table/t/append?writer=behind&seq=4", move)
	l.expectJoins("t", 2)
	l.expectJoins("u", 1)
}

func TestNoRowIsTakenUntilARewindsGapsAreLogged(t *testing.T) {
	l := twoStreams(t).restart()
	l.journal.Refusal = fault.OutOfSpace
	l.Rewound()
	l.Do("table/t/scan", "")
	l.journal.Refusal = nil
	l.Do("table/t/append", move)
	l.expectJoins("t", 0)
}

func TestRequestsThatChangedNothingAreNoSignOfARewind(t *testing.T) {
	for _, reads := range []int{1, 15, 500} {
		first := twoStreams(t)
		first.Make("graph/g", `{"nodes": [{"id": "n", "op": "size", "table": "t"}]}`)
		logged, next := len(first.journal.Sets), 2+reads
		for seq := 2; seq < next; seq++ {
			path := []string{"graph/g/run?", "table/t/scan?", "table/t/sample?n=1&"}[seq%3] // the sample is refused
			_, _ = first.Try(t.Context(), fmt.Sprint(path, "writer=w&seq=", seq), "")
		}
		first.Do("table/t/scan?writer=reader&seq=0", "")
		if records := len(first.journal.Sets) - logged; records > 100 {
			t.Errorf("%d reads took %d records", reads, records)
		}
		for _, l := range []life{first.restart(), first.restartFromDump()} {
			l.Do(fmt.Sprintf("table/t/append?writer=reader&seq=1&after=w:%d", next-1), move)
			l.Do(fmt.Sprint("table/u/append?writer=w&seq=", next), move)
			l.expectJoins("t", 1)
			l.expectJoins("u", 1)
		}
		if l := first.restart(); reads <= 15 { // one lost request shows
			l.Do(fmt.Sprint("table/t/append?writer=w&seq=", next+1), move)
			l.expectJoins("t", 0)
		}
	}
}

func TestARetryAppliesToWhatWasMadeAgain(t *testing.T) {
	l := startFrom(t)
	const both = `{"nodes": [{"id": "a", "op": "append", "table": "t", "in": {"x": 1}}, {"id": "b", "op": "append", "table": "u", "in": {"x": 1}}]}`
	remake := func(tables ...string) {
		_ = l.Remove(graph.Graph, "g") // it is absent the first time
		for _, name := range tables {
			_ = l.Remove(graph.Table, name)
			l.Make("table/"+name, numberTable)
		}
		l.Make("graph/g", both)
	}
	remake("t", "u")
	l.Do("table/t/append?writer=w&seq=0", `{"x": 1}`)
	l.Do("graph/g/run?writer=v&seq=0", "")
	remake()
	l.Do("graph/g/run?writer=v&seq=0", "")
	l.Match(l.Info("table/u"), `{"size": 1}`)

	remake("t")
	l = l.restart()
	for range 2 {
		l.Do("table/t/append?writer=w&seq=0", `{"x": 1}`)
		l.Match(l.Info("table/t"), `{"size": 1}`)
	}
	l.Refuse("graph/g/run?writer=v&seq=0", "", fault.AlreadyApplied, "made again")
	remake("u")
	l.Do("graph/g/run?writer=v&seq=0", "")
	l.Match(l.Info("table/u"), `{"size": 1}`)
}

func TestNumberedStepsOnEveryWayIn(t *testing.T) {
	l := startFrom(t)
	l.Make("table/t", pairTable)
	l.Make("graph/g", `{"inputs": {"k": {"dtype": "int64"}}, "nodes": [
		{"id": "a", "op": "append", "table": "t", "in": {"terminated": false, "_stream": 1, "_step": "k"}}]}`)
	numbered := func(step int) string { return fmt.Sprintf(`{"terminated": false, "_stream": 1, "_step": %d}`, step) }
	l.Do("table/t/append", numbered(4))
	l = l.restartFromDump()
	l.Do("graph/g/run", `{"k": 5}`)
	l.Do("graph/g/run", `{"k": 7}`)
	l.expectJoins("t", 1)
	for _, step := range []int{8, 8 + 1<<32 + 1} {
		_, _, err := feed(l.Rig, "table/t/append", numbered(step))
		l.Check(err)
		l.expectJoins("t", 2)
	}
	l.Refuse("table/t/append", numbered(-1), fault.Invalid, "_step")
	l.Refuse("table/t/append", `{"terminated": false, "_stream": 1, "_position": -1}`, fault.Invalid, "_position")
}
