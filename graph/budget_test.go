package graph_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// list joins n items, in which # stands for the item's number and ^ for the one before.
func list(n int, item string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = strings.NewReplacer("#", fmt.Sprint(i+1), "^", fmt.Sprint(i)).Replace(item)
	}
	return strings.Join(items, ",")
}

func zeros(n int) string { return "[" + strings.Repeat("0,", n-1) + "0]" }

func TestCompilingIsBoundedByTheWorkingMemory(t *testing.T) {
	const limit = 4 << 20
	for name, nodes := range map[string]string{
		"a large literal": `{"id": "a", "op": "const", "value": ` + zeros(1<<20) + `}`,
		"many nodes":      strings.Repeat(`{"":0},`, 1<<16) + "{}",
		"many operands":   `{"id": "a", "op": "concat", "in": ` + zeros(25_000) + `}`,
		"a loop whose states widen one after another": `{"id": "w", "op": "while", "state": {"s0": [0], ` + list(300, `"s#": [0]`) +
			`}, "test": {"outputs": {"continue": false}}, "body": {"outputs": {"s300": [0, 0], ` + list(300, `"s^": "w.s#"`) + `}}}`,
	} {
		t.Run(name, func(t *testing.T) {
			r := graphtest.On(t, host.New(0), graph.Limits{WorkingBytes: limit, Nodes: 64})
			definition := []byte(`{"nodes": [` + nodes + `]}`)
			fuzztest.Within(t, 8*limit, func() { // most of it is garbage at once
				_, err := r.Define(graph.Graph, "g", definition)
				r.Refused(err, fault.TooLarge, "compiling", "variables")
			})
		})
	}
}

func TestAllGraphsTogetherKeepNoMoreThanTheWorkingMemory(t *testing.T) {
	r := graphtest.On(t, host.New(0), graph.Limits{WorkingBytes: 1 << 20, Nodes: 4})
	definition := `{"outputs": {"x": ` + zeros(4096) + `}}` // 32 KiB of constant, and 8 of text
	for i := range 25 {
		r.Make(fmt.Sprint("graph/g", i), definition)
	}
	r.Refused(r.TryMake("graph/more", definition), fault.OutOfSpace, "the others take")
	r.Make("graph/g0", definition)
	r.Check(r.Remove(graph.Graph, "g0"))
	r.Make("graph/more", definition)
}
