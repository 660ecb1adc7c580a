package store

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
)

// step makes one commit.
type step func(*graph.Engine) error

func define(kind graph.Kind, name, definition string) step {
	return func(e *graph.Engine) error {
		_, err := e.Define(kind, name, []byte(definition))
		return err
	}
}

func remove(kind graph.Kind, name string) step {
	return func(e *graph.Engine) error { return e.Remove(kind, name) }
}

func tune(table, patch string) step {
	return func(e *graph.Engine) error { return e.Tune(table, []byte(patch)) }
}

// copyTo copies a table, or alters it if the two names are the same.
func copyTo(from, to, patch string) step {
	return func(e *graph.Engine) error {
		return e.Copy(context.Background(), graph.CopyRequest{From: from, To: to, Patch: []byte(patch)})
	}
}

func post(route, body string) step {
	return func(e *graph.Engine) error {
		_, err := call(e, route, body)
		return err
	}
}

// feed commits some gaps and a record with marks, as a source does. An empty body is skipped.
func feed(table string, gaps func(graph.Feeding), body string, marks ...effect.Mark) step {
	return func(e *graph.Engine) error {
		program, err := e.Program(graph.Table, table, "append")
		if err != nil {
			return err
		}
		apply := func(f graph.Feeding, _ int) error {
			if gaps(f); body == "" {
				return nil
			}
			return f.Run(graph.Record{Inputs: must(inputs(program, body))}, nil)
		}
		_, _, err = program.Feed(context.Background(), 1, apply, func(graph.Feeding) []effect.Mark { return marks })
		return err
	}
}

// restoreFrom restores the checkpoint of an engine that has taken some steps, replacing what exists.
func restoreFrom(steps ...step) step {
	saved := sync.OnceValue(func() []byte {
		e := graph.New(graph.Config{Host: host.New(1 << 40)})
		defer e.Close()
		for _, step := range steps {
			must(0, step(e))
		}
		return checkpointOf(e)
	})
	return func(e *graph.Engine) error { return restoreCheckpoint(e, bytes.NewReader(saved())) }
}

func checkpointOf(e *graph.Engine) []byte {
	var saved bytes.Buffer
	return must(&saved, WriteCheckpoint(context.Background(), &saved, e, nil, nil)).Bytes()
}

func restoreCheckpoint(e *graph.Engine, from io.Reader) error {
	restoration := must(e.NewRestoration(context.Background(), nil, graph.RestoreOptions{Replace: true}))
	defer restoration.Close()
	if err := ReadCheckpoint(from, restoration); err != nil {
		return err
	}
	_, err := restoration.Publish()
	return err
}

func cut(streams ...int64) func(graph.Feeding) { return func(f graph.Feeding) { f.Cut(streams) } }

const (
	numbers     = `"fields": {"x": {"dtype": "int64"}}`
	transitions = `"episodes": {}, "fields": {"obs": {"dtype": "int16"}, "next_obs": {"dtype": "int16"},
		"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}`
	prioritized = `"sampler": {"kind": "prioritized", "alpha": 1, "epsilon": 0}`
)

// moves returns transitions, each written as its stream's letter, then "." if it is terminated or "/" if truncated.
// Their observations count from first.
func moves(first int, script string) string {
	var rows strings.Builder
	for i, move := range strings.Fields(script) {
		fmt.Fprintf(&rows, `{"_stream": %d, "obs": %d, "next_obs": %d, "reward": %[2]d, "terminated": %[4]v, "truncated": %v}`+"\n",
			move[0]-'a', first+i, first+i+100, move[1:] == ".", move[1:] == "/")
	}
	return rows.String()
}

// stacks returns rows whose stacks of two frames slide on from frame first.
func stacks(first, count int) string {
	var rows strings.Builder
	for f := first; f < first+count; f++ {
		fmt.Fprintf(&rows, `{"_stream": 1, "obs": [[%d, 0], [%d, 0]], "next_obs": [[%[2]d, 0], [%d, 0]]}`+"\n", f, f+1, f+2)
	}
	return rows.String()
}

// workload has every kind of effect. The tables are small, so that their rings wrap.
var workload = []step{
	define(graph.Table, "plain", `{"capacity": 5, `+numbers+`}`),
	post("table/plain/append", `{"x": [1, 2, 3]}`),
	define(graph.Table, "ranked", `{"capacity": 4, `+prioritized+`, `+numbers+`}`),
	post("table/ranked/append", `{"x": [10, 11, 12], "_priority": [1, 8, 2]}`),
	define(graph.Table, "episodes", `{"capacity": 9, `+transitions+`}`),
	post("table/episodes/append", moves(0, "a b a b. a")),
	define(graph.Table, "windows", `{"capacity": 9, "sequence": {"length": 3, "stride": 2, "ends": "pad"}, `+
		prioritized+`, `+transitions+`}`),
	post("table/windows/append", moves(0, "a a b a b/ a")),
	define(graph.Table, "frames", `{"capacity": 6, "frames": {"fields": ["obs", "next_obs"], "stack": 2, "capacity": 9},
		"fields": {"obs": {"dtype": "uint8", "shape": [2, 2]}, "next_obs": {"dtype": "uint8", "shape": [2, 2]}}}`),
	post("table/frames/append", stacks(0, 3)),
	define(graph.Table, "queue", `{"capacity": 4, "sampler": {"kind": "fifo"}, `+numbers+`}`),
	post("table/queue/append?writer=actor&seq=0", `{"x": [20, 21, 22]}`),
	define(graph.Table, "limited", `{"capacity": 4, "rate_limit": {"samples_per_insert": 2, "tolerance": 50}, `+numbers+`}`),
	post("table/limited/append", `{"x": [30, 31]}`),
	define(graph.Variable, "count", `{"dtype": "int64", "shape": [], "value": 40}`),
	define(graph.Graph, "both", `{"inputs": {"x": {"dtype": "int64", "shape": []}}, "outputs": {}, "nodes": [
		{"id": "a", "op": "append", "table": "plain", "in": {"x": "x"}},
		{"id": "b", "op": "append", "table": "ranked", "in": {"x": "x"}},
		{"id": "c", "op": "assign_add", "variable": "count", "in": [1]}]}`),
	post("graph/both/run", `{"x": 50}`),
	post("table/ranked/update", `{"_id": [1, 99, 2], "x": [111, 0, 112], "_priority": [3, 1, 0]}`),
	feed("episodes", cut(0), moves(5, "a b a"), effect.Mark{Key: "source/0", Value: []byte{1}}),
	post("table/queue/sample?n=2&writer=trainer&seq=0", ""),
	define(graph.Table, "brief", `{"capacity": 3, `+numbers+`}`),
	post("table/brief/append", `{"x": [60, 61]}`),
	post("table/frames/append", stacks(3, 2)),
	post("table/episodes/remove?writer=trainer&seq=1", `{"_id": [2, 6]}`),
	post("table/frames/remove", `{"_id": [3]}`),
	post("table/limited/append", `{"x": [32, 33, 34]}`),
	post("table/windows/append", moves(6, "b a b a. b")),
	post("table/plain/append?writer=actor&seq=1", `{"x": [4, 5, 6, 7, 8, 9, 10]}`),
	remove(graph.Table, "brief"),
	define(graph.Table, "brief", `{"capacity": 2, "fields": {"y": {"dtype": "float16", "shape": [2]}}}`),
	post("table/brief/append", `{"y": [0.5, 1.5]}`),
	feed("episodes", graph.Feeding.CutAll, "", effect.Mark{Key: "source/1", Value: []byte{2}}),
	tune("limited", `{"rate_limit": {"samples_per_insert": 3, "tolerance": 60}, "min_size": 2}`),
	post("graph/both/run?writer=actor&seq=2", `{"x": 51}`),
	post("table/ranked/sample?n=1", `{"_id": [3], "_priority": [5]}`),
	post("table/episodes/append", moves(8, "b a a/ b a")),
	post("table/frames/append", stacks(20, 3)),
	post("table/plain/remove", `{"_id": [9]}`),
	post("table/plain/clear", ""),
	restoreFrom(
		define(graph.Table, "plain", `{"capacity": 6, `+numbers+`}`), post("table/plain/append", `{"x": [80, 81, 82]}`),
		define(graph.Table, "saved", `{"capacity": 5, `+prioritized+`, `+transitions+`}`), post("table/saved/append", moves(30, "a b a a. b a b")),
		define(graph.Table, "best", `{"capacity": 3, "evict": "lowest", `+numbers+`}`), post("table/best/append", `{"x": [0, 1, 2, 3], "_priority": [5, 1, 7, 6]}`),
	),
	post("table/best/append", `{"x": [4, 5], "_priority": [8, 0]}`),
	define(graph.Variable, "weights", `{"dtype": "float32", "shape": [2]}`),
	post("variable/weights/assign", `{"value": [0.25, -1]}`),
	post("table/queue/append", `{"x": [23, 24, 25]}`),
	define(graph.Graph, "idle", `{"outputs": {"n": "n"}, "nodes": [{"id": "n", "op": "size", "table": "brief"}]}`),
	post("table/windows/update", `{"_id": [6], "_priority": [7]}`),
	feed("windows", cut(), moves(11, "b b a b"), effect.Mark{Key: "source/0"}),
	post("table/limited/append", `{"x": [35]}`),
	post("table/episodes/update", `{"_id": [9], "reward": [-9]}`),
	remove(graph.Graph, "idle"),
	define(graph.Variable, "gone", `{"dtype": "bool", "shape": []}`),
	post("graph/both/run", `{"x": 52}`),
	remove(graph.Variable, "gone"),
	restoreFrom(
		define(graph.Table, "saved", `{"capacity": 3, `+numbers+`}`), post("table/saved/append", `{"x": [90, 91]}`),
		define(graph.Variable, "count", `{"dtype": "int64", "shape": [], "value": 7}`), post("variable/count/assign", `{"value": 8}`),
		define(graph.Graph, "peek", `{"outputs": {"n": "n"}, "nodes": [{"id": "n", "op": "size", "table": "saved"}]}`),
	),
	copyTo("ranked", "ranked", `{"capacity": 6, "fields": {"x": {"dtype": "int64"}, "v": {"dtype": "int8", "default": 3}}}`),
	copyTo("frames", "fork", `{"capacity": 8}`),
	post("table/queue/remove", `{"_id": [3]}`),
	post("table/windows/remove", `{"_id": [11, 6]}`),
	post("table/queue/sample?n=1", ""),
	post("table/limited/sample?n=4", ""),
	tune("plain", `{"min_size": 2}`),
	post("table/plain/append?writer=actor&seq=3", `{"x": [70, 71]}`),
}
