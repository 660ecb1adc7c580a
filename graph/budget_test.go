package graph_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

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

func TestADefinitionPastTheLimitsIsRefusedBeforeItIsDecoded(t *testing.T) {
	const limit, table = 1 << 20, `{"capacity": 1, "fields": {"x": {"dtype": "int8"}}}`
	r := graphtest.On(t, host.New(1<<30), graph.Limits{WorkingBytes: limit, ReplyBytes: limit, Nodes: 1})
	refused := func(text string, try func([]byte) error, words ...string) {
		t.Helper()
		definition := []byte(text)
		fuzztest.Within(t, limit, func() { r.Refused(try(definition), fault.TooLarge, words...) })
	}
	define := func(kind graph.Kind) func([]byte) error {
		return func(text []byte) error {
			_, err := r.Define(kind, "new", text)
			return err
		}
	}
	members := "{" + list(50_000, `"x#": {}`) + "}"
	refused(`{"capacity": 1, "fields": `+members+`}`, define(graph.Table), "--max-working-memory")
	refused(`{"dtype": "int8", "shape": `+zeros(250_000)+`}`, define(graph.Variable), "--max-working-memory")
	refused(`{"dtype": "int8", "value": `+members+`}`, define(graph.Variable), "--max-working-memory")
	refused(`{"dtype": "int64", "value": `+zeros(limit/8+1)+`}`, define(graph.Variable), "once decoded", "--max-body")
	r.Make("variable/v", `{"dtype": "int64", "value": `+zeros(limit/8)+`}`)
	r.Make("table/t", table)
	refused(`{"rate_limit": `+members+`}`, func(text []byte) error { return r.Tune("t", text) }, "--max-working-memory")
}

func TestLargeDefinitionsAndRoutesObeyTheLimitOnTime(t *testing.T) {
	r := graphtest.On(t, host.New(1<<30), graph.Limits{RunTime: time.Nanosecond})
	const many, late = 100_000, "--max-run-time"
	r.Refused(r.TryMake("variable/v", `{"dtype": "int8", "value": `+zeros(many)+`}`), fault.TooLarge, late)
	r.Refused(r.TryMake("graph/g", `{"outputs": {"x": `+zeros(many)+`}}`), fault.TooLarge, late)
	r.Make("table/t", `{"capacity": 100000, "fields": {"x": {"dtype": "int64"}}}`)
	for range 100 { // small requests are not timed
		r.Do("table/t/append", `{"x": `+zeros(many/100)+`}`)
	}
	ids := `{"_id": ` + zeros(many) + `}`
	for verb, body := range map[string]string{
		"append": `{"x": ` + zeros(many) + `}`, "sample?n=100000": "", "scan?n=100000": "", "get": ids, "update": ids, "remove": ids,
	} {
		r.Refuse("table/t/"+verb, body, fault.TooLarge, late)
	}
	r.Match(r.Info("table/t"), `{"size": 100000, "appended": 100000, "sampled": 0}`)
	r.Do("table/t/clear", "")
}
