package graph_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// world is a small engine with one thing of every sort for a graph to name.
type world struct {
	*graphtest.Rig
	t       *testing.T
	journal *graphtest.Journal
}

func emptyWorld(t *testing.T) *graphtest.Rig {
	return graphtest.On(t, host.New(0), graph.Limits{Rank: 3, Nodes: 64, Iterations: 20, WorkingBytes: 1 << 20, ReplyBytes: 64 << 10})
}

func newWorld(t *testing.T) *world {
	w := &world{Rig: emptyWorld(t), t: t}
	w.journal = w.Restore()
	const fields = `"capacity": 4, "fields": {"x": {"dtype": "float32"}`
	const flags = `, "reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}`
	const steps = `{"x": [1, 2, 3], "reward": [1, 1, 1], "terminated": [0, 0, 1], "truncated": [0, 0, 0], "_stream": [7, 7, 7]}`
	for _, table := range [][3]string{
		{"ranked", fields + `}, "sampler": {"kind": "prioritized"}`, `{"x": [1, 2, 3]}`},
		{"queue", fields + `}, "sampler": {"kind": "fifo"}`, `{"x": [1, 2]}`},
		{"steps", fields + flags + `, "episodes": {"next": ["x"]}`, steps},
		{"windows", fields + flags + `, "episodes": {}, "sequence": {"length": 2, "ends": "pad"}`, steps},
	} {
		w.Make("table/"+table[0], "{"+table[1]+"}")
		w.Do("table/"+table[0]+"/append", table[2])
	}
	w.Make("variable/v", `{"dtype": "float32", "value": [1, 0, -1]}`)
	w.Make("variable/k", `{"dtype": "int64", "value": 2}`)
	return w
}

func contents(r *graphtest.Rig) string {
	var replies []graphtest.Reply
	for _, name := range r.Names(graph.Table) {
		replies = append(replies, r.Do("table/"+name+"/scan", ""))
	}
	for _, name := range r.Names(graph.Variable) {
		replies = append(replies, r.Do("variable/"+name+"/get", ""))
	}
	return fmt.Sprintf("%s", replies)
}

// define reports whether the graph g was made.
func (w *world) define(definition string) bool {
	var err error
	sets := len(w.journal.Sets)
	fuzztest.Within(w.t, 16<<20, func() { err = w.TryMake("graph/g", definition) })
	if fuzztest.Refused(w.t, err) && (len(w.Names(graph.Graph)) > 0 || len(w.journal.Sets) > sets) {
		w.t.Fatalf("a refused graph was kept: %v", err)
	}
	return err == nil
}

// exercise runs g twice, and then checks that a restart finds the same graph and the same contents.
func (w *world) exercise(inputs string) {
	w.Make("graph/g", string(w.journal.Sets[len(w.journal.Sets)-1].Definitions[0].JSON))
	if program, request, err := w.Prepare("graph/g/run", inputs); !fuzztest.Refused(w.t, err) {
		w.run(program, request)
		w.run(program, request)
	}
	restarted := emptyWorld(w.t)
	restarted.Restore(w.journal.Sets...)
	if got, want := fmt.Sprint(restarted.Info("graph/g"), contents(restarted)), fmt.Sprint(w.Info("graph/g"), contents(w.Rig)); got != want {
		w.t.Fatalf("after a restart:\n%s\nwant\n%s", got, want)
	}
}

func (w *world) run(program *graph.Program, request graph.Request) {
	var result *graph.Result
	var err error
	before, sets := contents(w.Rig), len(w.journal.Sets)
	fuzztest.Within(w.t, 16<<20, func() { result, err = program.Run(w.t.Context(), request) })
	if fuzztest.Refused(w.t, err) {
		if after := contents(w.Rig); after != before || len(w.journal.Sets) > sets {
			w.t.Fatalf("the run failed with %v, and changed\n%s\nto\n%s", err, before, after)
		}
		return
	}
	defer result.Release()
	var declared map[string]tensor.Spec
	w.Check(json.Unmarshal(w.Info("graph/g")["results"], &declared))
	if len(result.Outputs) != len(declared) {
		w.t.Fatalf("got %v, want %v", result.Outputs, declared)
	}
	for _, out := range result.Outputs {
		size, valid := tensor.Spec{DType: out.DType, Shape: out.Shape}.Size()
		want := declared[out.Name]
		if !valid || size != len(out.Data) || out.DType != want.DType ||
			!slices.EqualFunc(out.Shape, want.Shape, func(got, want int) bool { return got == want || want == -1 }) {
			w.t.Fatalf("got %q as %s %v in %d bytes, want %v", out.Name, out.DType, out.Shape, len(out.Data), want)
		}
	}
}

const (
	declaredInputs = `"inputs": {"f": {"dtype": "float32", "shape": [-1]}, "m": {"dtype": "float32", "shape": [-1, -1]},
		"i": {"dtype": "int64", "shape": [-1]}, "b": {"dtype": "bool", "shape": [-1]}}`
	usualInputs = `{"f": [0.5, 2, -1], "m": [[1, 2, 3], [4, 5, 6]], "i": [0, 2, 1], "b": [true, false, true]}`
)

// FuzzGraphText compiles any text, and runs what compiles.
func FuzzGraphText(f *testing.F) {
	for op := range grammar["OP"] {
		s := script{byte(op), 1, 0, 1, 0, 1}
		f.Add(graphOf([]string{s.node("n", nil)}, "f"), usualInputs)
	}
	f.Add(`{"nodes": [{"id": "w", "op": "while", "state": {"n": 0, "all": [0]},
		"test": {"nodes": [{"id": "more", "op": "lt", "in": ["w.n", 3]}], "outputs": {"continue": "more"}},
		"body": {"nodes": [{"id": "n", "op": "assign_add", "variable": "k", "in": [1]}, {"id": "all", "op": "concat", "in": ["w.all", [1]]},
			{"id": "s", "op": "sample", "table": "steps", "n": "n.old", "n_step": 2, "gamma": 0.5, "seed": 1}],
			"outputs": {"n": "n.new", "all": "all", "each": "n._version"}}}], "outputs": {"all": "w.all", "each": "w.each"}}`, "")
	f.Fuzz(func(t *testing.T, definition, inputs string) {
		if w := newWorld(t); w.define(definition) {
			w.exercise(inputs)
		}
	})
}

// FuzzBuiltGraph reaches deeper than changes to a text do. It grows a graph by the nodes that compile.
func FuzzBuiltGraph(f *testing.F) {
	for op := range grammar["OP"] {
		f.Add([]byte{byte(op), 1, 0, 1, 0, 1, byte(op), 0, 0, 0, 0, 0, 0, 0, 0}, usualInputs)
	}
	f.Add([]byte{7, 2, 1}, `{"f": [], "m": [[], []], "i": [], "b": []}`)
	f.Fuzz(func(t *testing.T, choices []byte, inputs string) {
		w, s := newWorld(t), script(choices)
		var nodes, values []string
		for i := 0; i < 8 && len(s) > 0; i++ {
			id := fmt.Sprint("n", i)
			node := s.node(id, values)
			results := []string{id}
			if shown := resultsOf.FindStringSubmatch(fmt.Sprint(w.TryMake("graph/g", graphOf(append(nodes, node), id+".?")))); shown == nil {
				continue
			} else if shown[1] != "none" {
				results = strings.Split(id+"."+strings.ReplaceAll(shown[1], ", ", " "+id+"."), " ")
			} else if strings.Contains(node, `"check"`) || strings.Contains(node, `"cond"`) {
				results = nil
			}
			nodes, values = append(nodes, node), append(results, values...)
		}
		definition := graphOf(nodes, values...)
		t.Log(definition)
		if w.define(definition) {
			w.exercise(inputs)
		}
	})
}

// resultsOf learns a sound node's results from the refusal of one that it lacks.
var resultsOf = regexp.MustCompile(`has no result "\?"; its results are: (.*)`)

func graphOf(nodes []string, outputs ...string) string {
	members := make([]string, len(outputs))
	for i, operand := range outputs {
		members[i] = fmt.Sprintf(`"o%d": %q`, i, operand)
	}
	return fmt.Sprintf(`{%s, "nodes": [%s], "outputs": {%s}}`, declaredInputs, strings.Join(nodes, ", "), strings.Join(members, ", "))
}

// grammar gives the choices for each word in capitals. VALUE is an earlier result, ID the node's own id, and NODE an inner node.
var grammar = map[string][]string{
	"OP": {
		`UNARY, "in": [X]`, `BINARY, "in": [X, X]`, `"where", "in": [X, X, X]`, `"clip", "in": [X, X, X]`, `"matmul", "in": [X, X]`,
		`"cast", "dtype": DTYPE, "in": [X]`, `"const", "dtype": DTYPE, "value": LITERAL`, `REDUCE, "in": [X]`,
		`REDUCE, "in": [X], "axis": AXIS, "keepdims": FLAG`, `"reshape", "in": [X], "shape": [LENGTH, LENGTH]`,
		`"reshape", "in": [X], "shape": [LENGTH, LENGTH, LENGTH]`, `"reshape", "in": [X], "shape": X`, `"concat", "in": [X, X], "axis": AXIS`,
		`"concat", "in": [X, X, X]`, `"take", "in": [X, X]`, `"take", "in": [X, X], "axis": -1`,
		`"slice", "in": [X], "start": X`, `"slice", "in": [X], "axis": -1, "stop": X, "step": X`, `"slice", "in": [X], "axis": 1, "step": -2`,
		`"filter", "in": [X, X]`, `"check", "in": [X]`,
		`"read", "variable": VARIABLE`, `"assign", "variable": VARIABLE, "in": [X]`, `"assign_add", "variable": VARIABLE, "in": [X]`,
		`"size", "table": TABLE`, `"append", "table": TABLE, "in": {"x": X}`, `"append", "table": "ranked", "in": {"x": X, "_priority": X}`,
		`"append", "table": TABLE, "in": {"x": X, "reward": "f", "terminated": X, "truncated": "b", "_stream": X}`,
		`"sample", "table": TABLE, "n": LENGTH, DRAW`, `"sample", "table": "ranked", "n": 2, "in": {"_id": X, "_priority": X}`,
		`"update", "table": TABLE, "in": {"_id": X, "x": X}`, `"update", "table": "ranked", "in": {"_id": X, "_priority": X}`,
		`"get", "table": TABLE, "in": {"_id": X}`, `"scan", "table": TABLE, "from": LENGTH, "n": LENGTH`,
		`"cond", "if": X, "then": {"nodes": [NODE], "outputs": {"y": INNER}}, "else": {"outputs": {"y": X}}`,
		`"while", "state": {"n": 0, "s": X}, "test": {"nodes": [{"id": "ID-t", "op": "lt", "in": ["ID.n", LENGTH]}], "outputs": {"continue": "ID-t"}},
			"body": {"nodes": [{"id": "ID-n", "op": "add", "in": ["ID.n", 1]}, NODE], "outputs": {"n": "ID-n", "s": INNER, "each": INNER}}`,
	},
	"X":       {`VALUE`, `"f"`, `"i"`, `"b"`, `"m"`, `LITERAL`},
	"INNER":   {`"ID-"`, `"ID.s"`, `"ID-.x"`, `"ID-.new"`, `"ID-.old"`, `"ID-._id"`, `"ID-.s"`, `X`},
	"LITERAL": {`0`, `true`, `-1`, `2.5`, `[]`, `[[]]`, `[1]`, `[[1], [0]]`, `[[0, 1], [2, -1]]`, `"NaN"`, `false`, `-9223372036854775808`},
	"LENGTH":  {`2`, `1`, `0`, `-1`, `3`, `VALUE`, `100000`, `2147483647`, `4294967296`, `576460752303423488`, `9223372036854775807`},
	"DRAW": {`"seed": LENGTH`, `"beta": X`, `"n_step": LENGTH`, `"n_step": 2, "gamma": X`, `"newest": LENGTH`, `"replace": false`,
		`"future": ["x"]`, `"normalize": "table"`, `"totals": true`, `"steps": ["x:-2:3"], "pad": "edge"`, `"steps": "x:-100"`, `"steps": "x:0:2000000000"`},
	"UNARY":    quoted("neg abs sqrt exp log not shape"),
	"BINARY":   quoted("add sub mul div pow min max eq ne lt le gt ge and or"),
	"REDUCE":   quoted("reduce_sum reduce_mean reduce_min reduce_max"),
	"DTYPE":    quoted("bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"),
	"TABLE":    quoted("steps ranked queue windows"),
	"VARIABLE": quoted("k v"),
	"AXIS":     {"0", "1", "-1", "2"},
	"FLAG":     {"false", "true"},
}

func quoted(words string) []string {
	return strings.Fields(`"` + strings.ReplaceAll(words, " ", `" "`) + `"`)
}

// script is the choices that are left to make. Once it is empty, each choice is the first.
type script []byte

func (s *script) choose(among []string) (choice string) {
	if len(*s) == 0 {
		return among[0]
	}
	choice, *s = among[int((*s)[0])%len(among)], (*s)[1:]
	return choice
}

var capitals = regexp.MustCompile(`\b[A-Z]+\b`)

func (s *script) node(id string, values []string) string {
	var expand func(string) string
	expand = func(word string) string {
		switch word {
		case "ID":
			return id
		case "VALUE":
			return `"` + s.choose(append(slices.Clip(values), "f")) + `"`
		case "NODE":
			return s.node(id+"-", append([]string{id + ".s"}, values...))
		}
		return capitals.ReplaceAllStringFunc(s.choose(grammar[word]), expand)
	}
	return fmt.Sprintf(`{"id": %q, "op": %s}`, id, expand("OP"))
}
