package graph_test

import (
	"context"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// feed gives a program records with some bodies, each from stream 9, and marks how many went in.
func feed(r *graphtest.Rig, path string, bodies ...string) (n int, rows graph.FedRows, err error) {
	var p *graph.Program
	requests := make([]graph.Request, len(bodies))
	for i, body := range bodies {
		p, requests[i], err = r.Prepare(path, body)
		r.Check(err)
	}
	apply := func(f graph.Feeding, i int) error {
		n = i + 1
		return f.Run(graph.Record{Inputs: requests[i].Inputs, Stream: new(int64(9))}, nil)
	}
	return p.Feed(context.Background(), len(bodies), apply, func(graph.Feeding) []effect.Mark { return []effect.Mark{{Key: "offset", Value: []byte{byte(n)}}} })
}

func TestFeedCommitsTheLongestPrefixWithItsMarks(t *testing.T) {
	r := graphtest.New(t)
	journal := r.Restore()
	r.Make("table/q", smallQueue)
	for _, last := range []string{`{"x": [[1]]}`, `{"x": [4, 5]}`} { // one that is bad, and one that has no room yet
		r.Do("table/q/clear", "")
		recorded := len(journal.Sets)
		n, rows, err := feed(r, "table/q/append", `{"x": [1, 2]}`, `{"x": 3}`, last, `{"x": 6}`)
		if n != 2 || rows.Appended != 3 || err != nil || r.Marks("off")["offset"][0] != 2 || len(journal.Sets) != recorded+1 {
			t.Fatalf("got %d records, %+v, %v, marks %v and %d runs", n, rows, err, r.Marks(""), len(journal.Sets)-recorded)
		}
		r.Expect("table/q/scan", "", `{"x": [1, 2, 3]}`)
	}
	_, _, err := feed(r, "table/q/append", `{"x": [[1]]}`, `{"x": 6}`)
	r.Refused(err, fault.Invalid, "shape")
}

func TestFeedStandsInForAMissingStream(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", `{"capacity": 8, "fields": {"x": {"dtype": "int8"}}, "episodes": {"terminated": "", "truncated": ""}}`)
	r.Make("graph/g", `{"inputs": {"x": {"dtype": "int8", "shape": [-1]}, "_stream": {"dtype": "int64", "shape": [-1]}},
		"nodes": [{"id": "a", "op": "append", "table": "t", "in": {"x": "x", "_stream": "_stream"}}]}`)
	for _, path := range []string{"table/t/append", "graph/g/run"} {
		_, _, err := feed(r, path, `{"x": [1, 2]}`, `{"x": 3, "_stream": 4}`)
		r.Check(err)
	}
	r.Expect("table/t/scan", "", `{"_stream": [9, 9, 4, 9, 9, 4]}`)
}
