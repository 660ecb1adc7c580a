package graph_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkUpdateAndSample sets a graph of the two ops against a baseline of calling one after the other.
func BenchmarkUpdateAndSample(b *testing.B) {
	r := graphtest.On(b, host.New(0), graph.Limits{})
	r.Make("table/t", `{"capacity": 1000000, "sampler": {"kind": "prioritized"}, "fields": {"x": {"dtype": "float32", "shape": [41]}}}`)
	r.Make("graph/g", `{"inputs": {"_id": {"dtype": "int64", "shape": [-1]}, "_priority": {"dtype": "float32", "shape": [-1]}},
		"nodes": [{"id": "was", "op": "update", "table": "t", "in": {"_id": "_id", "_priority": "_priority"}}, {"id": "b", "op": "sample", "table": "t", "n": 256}],
		"outputs": {"old": "was._priority", "found": "was._found", "x": "b.x", "_id": "b._id", "_probability": "b._probability", "_weight": "b._weight"}}`)
	fill := r.Call("table/t/append", nil, tensor.Tensor{Name: "x", DType: tensor.Float32, Shape: []int{1000, 41}, Data: elem.Make(1000 * 41 * 4)})
	for range 1000 {
		fill()
	}
	ids, priorities := make([]int64, 256), make([]float32, 256)
	inputs := []tensor.Tensor{graphtest.Vector("_id", tensor.Int64, ids), graphtest.Vector("_priority", tensor.Float32, priorities)}
	update, sample := r.Call("table/t/update", nil, inputs...), r.Call("table/t/sample?n=256", nil)
	benchtest.Race(b, func() {
		for i := range ids {
			ids[i], priorities[i] = rand.Int64N(1_000_000), rand.Float32()
		}
	}, func() { update(); sample() }, r.Call("graph/g/run", nil, inputs...))
}

// BenchmarkScalarGraph sets 50 scalar nodes against a baseline of an empty HTTP round trip on loopback.
func BenchmarkScalarGraph(b *testing.B) {
	r := graphtest.On(b, host.New(0), graph.Limits{})
	r.Make("variable/v", `{"dtype": "float32"}`)
	nodes := []string{`{"id": "n0", "op": "read", "variable": "v"}`}
	for i := 1; i < 49; i++ {
		nodes = append(nodes, fmt.Sprintf(`{"id": "n%d", "op": %q, "in": ["n%d", 0.5]}`, i, []string{"add", "mul", "max"}[i%3], i-1))
	}
	r.Make("graph/g", `{"nodes": [`+strings.Join(nodes, ",")+`, {"id": "set", "op": "assign", "variable": "v", "in": ["n48"]}], "outputs": {"v": "set.new"}}`)
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, server.URL, nil)
	r.Check(err)
	benchtest.Race(b, func() {}, func() {
		response, err := server.Client().Do(request)
		r.Check(err)
		response.Body.Close()
	}, r.Call("graph/g/run", nil))
}
