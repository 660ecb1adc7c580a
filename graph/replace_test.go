package graph_test

import (
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestWaitingRequestsMoveToWhatIsRestored(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/q", smallQueue)
	r.Make("variable/v", `{"dtype": "int8", "value": 7}`)
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "sample", "table": "q", "n": 1}], "outputs": {"x": "s.x"}}`)
	r.Do("table/q/append", `{"x": [5, 5]}`)
	saved := r.TakeCheckpoint(nil)
	r.Do("table/q/clear", "")
	r.Do("variable/v/assign", `{"value": 8}`)

	route, run := r.Send("table/q/sample?n=1&timeout=1m", ""), r.Send("graph/g/run?timeout=1m", "")
	version, stale := r.Send("variable/v/get?after=1&timeout=1m", ""), r.Send("variable/v/get?after=1&timeout=1m&epoch="+r.Timeline("variable/v"), "")
	r.Until(func() bool { return graph.Waiting(r.Engine) == 4 })
	r.Check(r.RestoreCheckpoint(saved, replacing))
	route.Expect(`{"x": [5]}`)
	run.Expect(`{"x": [5]}`)
	version.Expect(`{"value": 7, "_version": 0}`)
	r.Refused(stale.Err(), fault.Conflict, "epoch")
}

func TestIDsThatWereOnTheirWayDuringARestoreMatchNothing(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", smallTable)
	r.Make("table/kept", smallTable)
	r.Make("graph/g", `{"inputs": {"a": {"dtype": "int64", "shape": [1]}, "b": {"dtype": "int64", "shape": [1]}}, "nodes": [
		{"id": "t", "op": "remove", "table": "t", "in": {"_id": "a"}}, {"id": "k", "op": "remove", "table": "kept", "in": {"_id": "b"}}],
		"outputs": {"t": "t._found", "kept": "k._found"}}`)
	r.Do("table/t/append", `{"x": 1}`)
	r.Do("table/kept/append", `{"x": 1}`)
	saved := r.TakeCheckpoint(&graph.Selection{Tables: []string{"t"}})
	for path, body := range map[string]string{"table/t/remove": `{"_id": [0]}`, "graph/g/run": `{"a": [0], "b": [0]}`} {
		held, request, err := r.Prepare(path, body)
		r.Check(err)
		r.Check(r.RestoreCheckpoint(saved, replacing))
		r.Check(r.RestoreCheckpoint(saved, replacing))
		result, err := held.Run(t.Context(), request)
		r.Check(err)
		if result.Program() != held.Latest() || result.Program() == held {
			t.Errorf("%s: the result does not name the program that ran", path)
		}
		result.Release()
	}
	r.Match(r.Info("table/t"), `{"size": 1}`)
	r.Match(r.Info("table/kept"), `{"size": 0}`)
}

func TestWhatIsReplacedKeepsItsUsers(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", smallTable)
	saved := r.TakeCheckpoint(nil)
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "size", "table": "t"}]}`)
	epoch := r.Info("graph/g")["epoch"]
	r.Check(r.RestoreCheckpoint(saved, replacing))
	r.Match(r.Info("graph/g"), `{"epoch": `+string(epoch)+`}`)
	r.Refused(r.Remove(graph.Table, "t"), fault.Conflict, `graph "g"`)
	r.Check(r.Remove(graph.Graph, "g"))
	r.Check(r.Remove(graph.Table, "t"))
}
