package graph_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// onDevice returns a rig with the variables m, v and i, and nodes that read them, so that ops run on its device.
func onDevice(t *testing.T) (r *graphtest.Rig, reads string) {
	r = graphtest.New(t)
	for name, definition := range map[string]string{
		"m": `{"dtype": "float32", "value": [[1, 2, 3], [4, 5, 6]]}`,
		"v": `{"dtype": "float32", "value": [1, 0, -1]}`,
		"i": `{"dtype": "int8", "value": [127, -1, 0]}`,
	} {
		r.Make("variable/"+name, definition)
		reads += fmt.Sprintf(`{"id": %q, "op": "read", "variable": %[1]q},`, name)
	}
	return r, reads
}

func TestOpsGiveNumPysValuesAndTheDeclaredDtypes(t *testing.T) {
	r, reads := onDevice(t)
	for i, c := range [][3]string{
		{`"add", "in": ["m", "v"]`, "float32", "[[2,2,2],[5,5,5]]"},
		{`"sub", "in": [[[10], [20]], "v"]`, "float32", "[[9,10,11],[19,20,21]]"},
		{`"add", "in": ["i", 1]`, "int8", "[-128,0,1]"},
		{`"add", "in": [1, 2.5]`, "float32", "3.5"},
		{`"div", "in": [1, "v"]`, "float32", `[1,"Infinity",-1]`},
		{`"max", "in": ["v", "-Infinity"]`, "float32", "[1,0,-1]"},
		{`"clip", "in": ["m", 2, 4.5]`, "float32", "[[2,2,3],[4,4.5,4.5]]"},
		{`"le", "in": ["i", 0]`, "bool", "[false,true,true]"},
		{`"where", "in": [[true, false, true], "v", 7]`, "float32", "[1,7,-1]"},
		{`"cast", "in": ["i"], "dtype": "uint8"`, "uint8", "[127,255,0]"},
		{`"const", "dtype": "float16", "value": [0.5]`, "float16", "[0.5]"},
		{`"matmul", "in": ["m", "v"]`, "float32", "[-2,-2]"},
		{`"matmul", "in": [[1, 1], "m"]`, "float32", "[5,7,9]"},
		{`"matmul", "in": ["v", "v"]`, "float32", "2"},
		{`"matmul", "in": [[[[1, 0]], [[0, 2]]], "m"]`, "float32", "[[[1,2,3]],[[8,10,12]]]"},
		{`"reduce_sum", "in": ["m"]`, "float32", "21"},
		{`"reduce_max", "in": ["m"], "axis": -1, "keepdims": true`, "float32", "[[3],[6]]"},
		{`"reduce_mean", "in": ["i"]`, "float64", "42"},
		{`"reduce_sum", "in": [[true, true, false]]`, "int64", "2"},
		{`"reduce_sum", "in": [[]]`, "float32", "0"},
		{`"reshape", "in": ["m"], "shape": [-1, 2]`, "float32", "[[1,2],[3,4],[5,6]]"},
		{`"concat", "in": ["m", [[7], [8]], "m"], "axis": 1`, "float32", "[[1,2,3,7,1,2,3],[4,5,6,8,4,5,6]]"},
		{`"concat", "in": [[], "v"]`, "float32", "[1,0,-1]"},
		{`"shape", "in": ["m"]`, "int64", "[2,3]"},
		{`"take", "in": ["m", -1]`, "float32", "[4,5,6]"},
		{`"take", "in": ["v", [[2, 2], [0, 1]]]`, "float32", "[[-1,-1],[1,0]]"},
		{`"take", "in": ["m", [2, 0]], "axis": -1`, "float32", "[[3,1],[6,4]]"},
		{`"slice", "in": ["m"], "start": 1`, "float32", "[[4,5,6]]"},
		{`"slice", "in": ["m"], "axis": 1, "start": -2, "stop": 99`, "float32", "[[2,3],[5,6]]"},
		{`"slice", "in": ["m"], "axis": -1, "step": -2`, "float32", "[[3,1],[6,4]]"},
		{`"slice", "in": ["i"], "start": 2, "stop": 1`, "int8", "[]"},
		{`"slice", "in": ["i"], "stop": -9223372036854775808, "step": -9223372036854775808`, "int8", "[0]"},
		{`"slice", "in": ["i"], "start": -9223372036854775808, "step": 9223372036854775807`, "int8", "[127]"},
		{`"filter", "in": ["m", [false, true]]`, "float32", "[[4,5,6]]"},
		{`"filter", "in": ["m", [false, false]]`, "float32", "[]"},
	} {
		name := fmt.Sprint("graph/g", i)
		r.Make(name, `{"nodes": [`+reads+`{"id": "y", "op": `+c[0]+`}], "outputs": {"y": "y"}}`)
		r.Expect(name+"/run", "", `{"y": `+c[2]+`}`)
		if results := r.Info(name)["results"]; !strings.Contains(string(results), `"`+c[1]+`"`) {
			t.Errorf("%s is declared as %s, want %s", c[0], results, c[1])
		}
	}
}

func TestMistakesAreRefusedWhenTheGraphIsMade(t *testing.T) {
	r, reads := onDevice(t)
	r.Make("table/t", `{"capacity": 4, "fields": {"x": {"dtype": "float32", "shape": [2]}}}`)
	loop := `"while", "state": {"s": 0}, "test": {"outputs": {"continue": true}}, `
	for op, words := range map[string]string{
		`"frobnicate"`:                                         "unknown op",
		`"neg", "in": ["v"], "axis": 0`:                        `unknown key "axis"`,
		`"neg", "in": ["v", "v"]`:                              "2 operands",
		`"neg", "in": ["culprit"]`:                             "neither an input nor an earlier node",
		`"neg", "in": ["v.old"]`:                               `no result "old"`,
		`"neg", "in": [true]`:                                  "not bool",
		`"add", "in": ["v", "i"]`:                              "add a cast",
		`"add", "in": ["i", 0.5]`:                              "0.5",
		`"add", "in": ["v", [1, 2]]`:                           "do not broadcast",
		`"sqrt", "in": ["i"]`:                                  "takes floats",
		`"and", "in": ["i", "i"]`:                              "takes bool",
		`"matmul", "in": ["m", "m"]`:                           "do not multiply",
		`"reshape", "in": ["m"], "shape": [4, -1]`:             "cannot reshape",
		`"reshape", "in": ["m"], "shape": [-1, -1]`:            "at most one -1",
		`"concat", "in": ["m", "v"]`:                           "do not join",
		`"reduce_sum", "in": ["m"], "axis": 2`:                 "axis 2",
		`"reduce_min", "in": [[]]`:                             "empty",
		`"take", "in": ["m", "v"]`:                             "want integers",
		`"take", "in": ["v", 0], "axis": 1`:                    "axis 1",
		`"slice", "in": [1]`:                                   "0 axes",
		`"slice", "in": ["v"], "step": 0`:                      `"step" is 0`,
		`"slice", "in": ["v"], "start": 0.5`:                   "0.5",
		`"slice", "in": ["v"], "stop": "v"`:                    "add a cast",
		`"slice", "in": ["v"], "stop": "i"`:                    "want one value",
		`"filter", "in": ["m", [true]]`:                        "one flag for each row",
		`"read", "variable": "w"`:                              `no variable "w"`,
		`"assign", "variable": "v", "in": [1]`:                 "the variable has [3]",
		`"assign_add", "variable": "v", "in": ["m"]`:           "the variable has [3]",
		`"append", "table": "t", "in": {"x": "v"}`:             `"x" has shape [3]`,
		`"append", "table": "t", "in": {"y": "v"}`:             `no field "y"`,
		`"sample", "table": "t"`:                               `"n" is missing`,
		`"sample", "table": "t", "n": "i"`:                     "want one value",
		`"sample", "table": "t", "n": 1, "n_step": 3`:          "episodes",
		`"cond", "if": [true, true], "then": {}`:               "want one value",
		`"cond", "if": true, "then": {"outputs": {"a": 1}}`:    "the same outputs",
		`"cond", "if": true, "then": {"nodes": [{"id": "m"}]}`: "same id",
		`"cond", "if": true, "then": {"outputs": {"a": "m"}}, "else": {"outputs": {"a": "v"}}`: "one rank",
		loop + `"body": {}`:                      `output "s" is missing`,
		loop + `"body": {"outputs": {"s": "v"}}`: "add a cast",
	} {
		r.Refused(r.TryMake("graph/g", `{"nodes": [`+reads+`{"id": "culprit", "op": `+op+`}]}`), fault.Invalid, `node "culprit"`, words)
	}
	r.Check(r.Remove(graph.Table, "t")) // no refused graph holds on to it
}

func TestShapesThatOnlyARunKnowsAreCheckedThen(t *testing.T) {
	r, reads := onDevice(t)
	for i, c := range [][2]string{
		{`"add", "in": ["v", "x"]`, "do not broadcast"},
		{`"matmul", "in": ["m", "x"]`, "do not multiply"},
		{`"reshape", "in": ["x"], "shape": [3]`, "cannot reshape"},
		{`"reshape", "in": ["v"], "shape": ["k"]`, "cannot reshape"},
		{`"take", "in": ["x", "k"]`, "index -7 is out of range for 2 rows"},
		{`"filter", "in": ["x", [true]]`, "mask"},
		{`"take", "in": ["m", "k"], "axis": 1`, "index -7 is out of range for 3 rows, on axis 1"},
		{`"assign", "variable": "v", "in": ["x"]`, "the variable has [3]"},
	} {
		name := fmt.Sprint("graph/g", i)
		r.Make(name, `{"inputs": {"x": {"dtype": "float32", "shape": [-1]}, "k": {"dtype": "int64"}}, "nodes": [`+reads+`{"id": "y", "op": `+c[0]+`}]}`)
		r.Refuse(name+"/run", `{"x": [1, 2], "k": -7}`, fault.Invalid, `node "y"`, c[1])
	}
}

func TestInputsAreCheckedByName(t *testing.T) {
	r := graphtest.New(t)
	r.Make("graph/g", `{"inputs": {"a.x": {"dtype": "int8", "shape": [-1, 2]}},
		"nodes": [{"id": "s", "op": "shape", "in": ["a.x"]}], "outputs": {"shape": "s", "one": 1}}`)
	r.Expect("graph/g/run", `{"a": {"x": [1, 2]}}`, `{"shape": [1, 2], "one": 1}`)
	r.Expect("graph/g/run", `{"a.x": []}`, `{"shape": [0, 2]}`)
	r.Refuse("graph/g/run", "", fault.Invalid, `"a.x" is missing`)
	r.Refuse("graph/g/run", `{"a.x": [[1]]}`, fault.Invalid, "shape [1 1], want [-1 2]")
	r.Refuse("graph/g/run", `{"b": 1}`, fault.Invalid, `no input "b"`)
	r.Refuse("graph/g/run?epoch=abc", `{"a.x": []}`, fault.Invalid, "no epoch")
	if reply := r.Do("graph/g/run?fields=one", `{"a.x": []}`); len(reply) != 1 {
		t.Errorf("got %s, want only one", reply)
	}
}

func TestParametersMayBeOperands(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", `{"capacity": 99, "fields": {"x": {"dtype": "int8"}}, "sampler": {"kind": "prioritized"}}`)
	r.Do("table/t/append", `{"x": [1, 2, 3], "_priority": [1, 2, 3]}`)
	r.Make("graph/g", `{"inputs": {"n": {"dtype": "int32"}, "beta": {"dtype": "float32"}, "seed": {"dtype": "uint64"}},
		"nodes": [{"id": "b", "op": "sample", "table": "t", "n": "n", "beta": "beta", "seed": "seed"}], "outputs": {"x": "b.x", "w": "b._weight"}}`)
	want := r.Do("table/t/sample?n=30&beta=0.7&seed=18446744073709551615", "")
	r.Expect("graph/g/run", `{"n": 30, "beta": 0.7, "seed": 18446744073709551615}`, fmt.Sprintf(`{"x": %s, "w": %s}`, want["x"], want["_weight"]))
	r.Refuse("graph/g/run", `{"n": -1, "beta": 0.7, "seed": 1}`, fault.Invalid, `node "b"`, `n is "-1"`)
}

func TestAValueNeverChangesOnceMade(t *testing.T) {
	r := graphtest.New(t)
	r.Make("variable/a", `{"dtype": "int64", "value": 1}`)
	r.Make("variable/b", `{"dtype": "int64", "value": 2}`)
	r.Make("table/t", `{"capacity": 1, "fields": {"x": {"dtype": "int64"}}}`)
	r.Make("graph/g", `{"nodes": [
		{"id": "a", "op": "read", "variable": "a"}, {"id": "b", "op": "read", "variable": "b"},
		{"id": "setA", "op": "assign", "variable": "a", "in": ["b"]}, {"id": "setB", "op": "assign", "variable": "b", "in": ["a"]},
		{"id": "bump", "op": "assign_add", "variable": "b", "in": [10]},
		{"id": "first", "op": "append", "table": "t", "in": {"x": "b"}}, {"id": "rows", "op": "scan", "table": "t"},
		{"id": "second", "op": "append", "table": "t", "in": {"x": "a"}}],
		"outputs": {"a": "a", "was": "setB.old", "rows": "rows.x", "version": "bump._version"}}`)
	r.Expect("graph/g/run", "", `{"a": 1, "was": 2, "rows": [2], "version": 1}`)
	r.Expect("variable/a/get", "", `{"value": 2, "_version": 1}`)
	r.Expect("variable/b/get", "", `{"value": 11, "_version": 1}`)
	r.Expect("table/t/scan", "", `{"x": [1]}`)
}

func TestLoopStatesMayGrowAndTradePlaces(t *testing.T) {
	r := graphtest.New(t)
	r.Make("variable/calls", `{"dtype": "int64"}`)
	r.Make("graph/g", `{"inputs": {"n": {"dtype": "int64"}}, "nodes": [{"id": "w", "op": "while", "state": {"a": [0], "b": [1], "all": [0]},
		"test": {"nodes": [{"id": "length", "op": "shape", "in": ["w.all"]}, {"id": "more", "op": "le", "in": ["length", "n"]}], "outputs": {"continue": "more"}},
		"body": {"nodes": [{"id": "sum", "op": "add", "in": ["w.a", "w.b"]}, {"id": "longer", "op": "concat", "in": ["w.all", "w.b"]},
			{"id": "call", "op": "assign_add", "variable": "calls", "in": [1]},
			{"id": "inner", "op": "while", "state": {"k": 0},
				"test": {"nodes": [{"id": "more", "op": "lt", "in": ["inner.k", "call.new"]}], "outputs": {"continue": "more"}},
				"body": {"nodes": [{"id": "next", "op": "add", "in": ["inner.k", 1]}], "outputs": {"k": "next"}}}],
			"outputs": {"a": "w.b", "b": "sum", "all": "longer", "sums": "sum", "counts": "inner.k", "olds": "call.old"}}}],
		"outputs": {"all": "w.all", "sums": "w.sums", "counts": "w.counts", "olds": "w.olds"}}`)
	r.Expect("graph/g/run", `{"n": 0}`, `{"all": [0], "sums": [], "counts": []}`)
	r.Expect("graph/g/run", `{"n": 6}`,
		`{"all": [0, 1, 1, 2, 3, 5, 8], "sums": [[1], [2], [3], [5], [8], [13]], "counts": [1, 2, 3, 4, 5, 6], "olds": [0, 1, 2, 3, 4, 5]}`)
	r.Expect("variable/calls/get", "", `{"value": 6, "_version": 1}`)
}
