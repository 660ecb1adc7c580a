package graph_test

import (
	"fmt"
	"io"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/benchtest"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// discard is a journal that keeps nothing.
type discard struct{ graphtest.Journal }

func (*discard) Record(*effect.Set) (int64, error) { return 0, nil }

// jobs returns everyday work by name, at some multiple of the usual rows, fields or nodes.
func jobs(t testing.TB, times, usualNodes int) map[string]func() {
	r := graphtest.On(t, host.New(0), graph.Limits{RunTime: time.Hour})
	r.Check(r.Resume(new(discard)))
	all := map[string]func(){}
	tableJobs(r, all, "rows", 256*times, 4)
	tableJobs(r, all, "fields", 32, 25*times)
	nodes := usualNodes * times
	for i := range nodes {
		r.Make(fmt.Sprint("variable/v", i+1), `{"dtype": "float32"}`)
	}
	const first, thrice = `{"id": "n0", "op": "const", "value": [1.5]}, `, `"test": {"nodes": [{"id": "t", "op": "lt", "in": ["w.i", 3]}], "outputs": {"continue": "t"}}`
	for shape, definition := range map[string]string{
		"deep": `"nodes": [` + first + list(nodes, `{"id": "n#", "op": "add", "in": ["n^", 0.5]}`) + `]`,
		"wide": `"nodes": [` + first + list(nodes, `{"id": "n#", "op": "neg", "in": ["n0"]}`) +
			`, {"id": "all", "op": "concat", "in": [` + list(nodes, `"n#"`) + `]}], "outputs": {` + list(nodes, `"o#": "n#"`) + `}`,
		"variables": `"nodes": [` + list(nodes, `{"id": "n#", "op": "assign_add", "variable": "v#", "in": [1]}`) + `], "outputs": {` + list(nodes, `"o#": "n#.old"`) + `}`,
		"tables":    `"nodes": [` + list(nodes/2, `{"id": "s#", "op": "sample", "table": "rows", "n": 1}, {"id": "u#", "op": "update", "table": "rows", "in": {"_id": "s#._id", "f1": "s#.f2"}}`) + `]`,
		"loop": `"nodes": [{"id": "w", "op": "while", "state": {"i": 0, ` + list(nodes, `"s#": 1`) + `}, ` + thrice + `, "body": {"nodes": [{"id": "i", "op": "add", "in": ["w.i", 1]}, ` +
			list(nodes, `{"id": "n#", "op": "neg", "in": ["w.s#"]}`) + `], "outputs": {"i": "i", ` + list(nodes, `"s#": "n#"`) + `}}}]`,
	} {
		definition = "{" + definition + "}"
		r.Make("graph/"+shape, definition)
		all["nodes/"+shape+"/compile"] = remake(r, graph.Graph, definition)
		all["nodes/"+shape+"/run"] = r.Call("graph/"+shape+"/run", nil)
	}
	return all
}

func remake(r *graphtest.Rig, kind graph.Kind, definition string) func() {
	return func() {
		r.Make(string(kind)+"/new", definition)
		r.Check(r.Remove(kind, "new"))
	}
}

// unusedDepth gives each decoding limits of its own. The process remembers headers with their limits, so none is found again.
var unusedDepth = 64

// tableJobs adds the work on a batch and its table, which is named for what varies.
func tableJobs(r *graphtest.Rig, all map[string]func(), name string, rows, fields int) {
	definition := fmt.Sprintf(`{"capacity": %d, "sampler": {"kind": "prioritized"}, "fields": {%s}}`, 4*rows, list(fields, `"f#": {"dtype": "float32", "shape": [2]}`))
	r.Make("table/"+name, definition)
	batch := make([]tensor.Tensor, fields)
	for i := range batch {
		batch[i] = tensor.Tensor{Name: fmt.Sprint("f", i+1), DType: tensor.Float32, Shape: []int{rows, 2}, Data: elem.Make(8 * rows)}
	}
	var columns strings.Builder
	r.Check(tensor.WriteJSON(&columns, batch))
	decode := func(format func(tensor.Decoder, []byte) ([]tensor.Tensor, error), body []byte) func() {
		decoder := tensor.Decoder{DTypeOf: func(string) (tensor.DType, error) { return tensor.Float64, nil }}
		return func() {
			unusedDepth++
			decoder.Limits.Depth = unusedDepth
			_, err := format(decoder, body)
			r.Check(err)
		}
	}
	add := r.Call("table/"+name+"/append", nil, batch...)
	add()
	for job, work := range map[string]func(){
		"read-json":         decode(tensor.Decoder.JSON, []byte(columns.String())),
		"read-json-rows":    decode(tensor.Decoder.JSON, []byte(strings.Repeat("{"+list(fields, `"f#": [0.5, 1]`)+"}\n", rows))),
		"read-safetensors":  decode(tensor.Decoder.Safetensors, slices.Concat(tensor.EncodeSafetensors(batch)...)),
		"write-json":        func() { r.Check(tensor.WriteJSON(io.Discard, batch)) },
		"write-safetensors": func() { tensor.EncodeSafetensors(batch) },
		"create":            remake(r, graph.Table, definition),
		"append":            add,
		"sample":            r.Call(fmt.Sprintf("table/%s/sample?n=%d", name, rows), nil),
		"sample-listed":     r.Call(fmt.Sprintf("table/%s/sample?n=%d&fields=%s", name, rows, strings.ReplaceAll(list(fields, "f#"), " ", "")), nil),
	} {
		all[name+"/"+job] = work
	}
}

func TestTenTimesTheJobAllocatesAboutTenTimesAsMuch(t *testing.T) {
	cost := func(work func()) (bytes, objects int) {
		runtime.GC()
		runtime.GC() // the pools are now empty, so both sizes pay for their buffers
		return fuzztest.Allocated(work)
	}
	usual := jobs(t, 1, 50)
	for name, work := range jobs(t, 10, 50) {
		bytes, objects := cost(usual[name])
		moreBytes, moreObjects := cost(work)
		// Slices and maps grow in steps, which may double a figure. A square would multiply it by ten again.
		if moreBytes > 20*bytes+16<<10 || moreObjects > 12*objects+64 {
			t.Errorf("%s: %d bytes in %d objects became %d in %d", name, bytes, objects, moreBytes, moreObjects)
		}
	}
}

// BenchmarkTenTimes sets each job at ten times its usual size against a baseline of doing the usual one ten times.
// A speedup of 1 is linear growth, and 0.1 is quadratic.
func BenchmarkTenTimes(b *testing.B) {
	usual, large := jobs(b, 1, 400), jobs(b, 10, 400)
	for _, name := range slices.Sorted(maps.Keys(usual)) {
		b.Run(name, func(b *testing.B) {
			benchtest.Race(b, func() {}, func() {
				for range 10 {
					usual[name]()
				}
			}, large[name])
		})
	}
}
