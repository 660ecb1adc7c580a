package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const someDefaults = `"a": {"dtype": "int16", "shape": [2], "default": -3}, "x": {"dtype": "float32"}, "z": {"dtype": "bool", "default": true}`

func TestADefaultFillsAFieldThatIsLeftOut(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(16, someDefaults))
	r.Do("table/t/append", `{"x": 0}`)
	r.Do("table/t/append", `{"x": [1, 2], "z": [false, true]}`)
	r.Do("table/t/append", `[{"x": 3, "z": false}, {"x": 4}, {"x": 5, "a": [7, 8]}, {"x": 6}, {"a": [9, 10], "x": 7, "z": false}]`)
	r.Expect("table/t/append", `{"x": []}`, `{"_id": []}`)
	r.Expect("table/t/append", `[]`, `{"_id": []}`)
	r.Refuse("table/t/append", `{"z": true}`, fault.Invalid, `"x" is missing`)
	r.Refuse("table/t/append", `[{"x": 1}, {"z": true}]`, fault.Invalid, `"x" is missing`)
	r.Refuse("table/t/append", `[{"x": 1}, {"x": 1, "a": 5}]`, fault.Invalid, `"a"`)
	r.Expect("table/t/scan", "", `{"x": [0, 1, 2, 3, 4, 5, 6, 7], "z": [true, false, true, false, true, true, true, false],
		"a": [[-3, -3], [-3, -3], [-3, -3], [-3, -3], [-3, -3], [7, 8], [-3, -3], [9, 10]]}`)
}

func TestAnUpdateLeavesAFieldWithADefaultAlone(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, someDefaults))
	r.Do("table/t/append", `{"x": [0, 1], "z": [false, false]}`)
	r.Refuse("table/t/update", `[{"_id": 0, "z": false}, {"_id": 1}]`, fault.Invalid, `"z" is missing`)
	r.Do("table/t/update", `{"_id": 0, "x": 5}`)
	r.Expect("table/t/scan", "", `{"x": [5, 1], "z": [false, false]}`)
}

func TestAGraphMayLeaveOutTheFlagsAndRewardOfEpisodes(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(8, `"done": {"dtype": "bool", "default": 0}, "reward": {"dtype": "float32", "default": 1}, "x": {"dtype": "int64"}`,
		`"episodes": {"terminated": "done", "truncated": "", "next": ["x"]}`))
	r.Make("graph/g", `{"inputs": {"x": {"dtype": "int64", "shape": [-1]}},
		"nodes": [{"id": "put", "op": "append", "table": "t", "in": {"x": "x", "_stream": 7}}], "outputs": {"ids": "put._id"}}`)
	r.Expect("graph/g/run", `{"x": [0, 1]}`, `{"ids": [0, 1]}`)
	r.Do("table/t/append", `{"x": 2, "done": true, "_stream": 7}`)
	r.Do("graph/g/run", `{"x": [3]}`)
	expectDraws(t, r, "n_step=5&gamma=1", "reward", map[int]float64{0: 3, 1: 2, 2: 1, 3: 1})
}

func TestAnAppendMustGiveSomeField(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, `"a": {"dtype": "int8", "default": 1}, "b": {"dtype": "int8", "default": 2}`, `"sampler": {"kind": "prioritized"}`))
	for _, body := range []string{`{}`, `[{}, {}]`, `{"_priority": [1, 2]}`} {
		r.Refuse("table/t/append", body, fault.Invalid, "leaves out every field")
	}
	r.Do("table/t/append", `[{}, {"b": 5}, {}]`)
	r.Expect("table/t/scan", "", `{"a": [1, 1, 1], "b": [2, 5, 2]}`)
}

func TestADefaultIsHeldExactlyAndComparedByValue(t *testing.T) {
	for _, c := range []struct{ dtype, given, same, want string }{
		{"int64", "9007199254740993", "9007199254740993.0", "9007199254740993"},
		{"uint64", "18446744073709551615", "18446744073709551615", "18446744073709551615"},
		{"bool", "1", "true", "true"},
		{"uint8", "false", "0", "0"},
		{"float32", "0.1", "1e-1", "0.1"},
		{"float16", "0.1", "0.099975586", "0.099975586"},
		{"float32", "-0", "-0.0e7", "-0.0"},
		{"bfloat16", `"NaN"`, `"NaN"`, `"NaN"`},
		{"float64", `"-Infinity"`, `"-Infinity"`, `"-Infinity"`},
	} {
		r := graphtest.New(t)
		for _, text := range []string{c.given, c.same, c.want} {
			r.Make("table/t", definition(1, fmt.Sprintf(`"x": {"dtype": "int8"}, "v": {"dtype": %q, "default": %s}`, c.dtype, text)))
		}
		r.Do("table/t/append", `{"x": 1}`)
		if got := string(r.Do("table/t/scan", "")["v"]); got != "["+c.want+"]" {
			t.Errorf("a %s default of %s gave %s, want %s", c.dtype, c.given, got, c.want)
		}
	}
}

func TestADefaultThatCannotWorkIsRefused(t *testing.T) {
	r := graphtest.New(t)
	for field, reason := range map[string]string{
		`"int8", "default": 128`:                    "-128 to 127",
		`"int64", "default": 0.5`:                   "an integer",
		`"int64", "default": "NaN"`:                 "an integer",
		`"bool", "default": 2`:                      "true, false, 0 or 1",
		`"float16", "default": 1e5`:                 "65504",
		`"float16", "default": 1e-9`:                "round to 0",
		`"float64", "default": 1e-400`:              "round to 0",
		`"float32", "default": "1"`:                 "the string",
		`"float32", "shape": [1], "default": [0.5]`: "one number",
	} {
		r.Refused(r.TryMake("table/t", definition(4, `"v": {"dtype": `+field+`}`)), fault.Invalid, `field "v"`, "default", reason)
	}
	stacked := definition(4, `"v": {"dtype": "uint8", "shape": [2, 3], "default": 0}`, `"frames": {"fields": ["v"], "stack": 2}`)
	r.Refused(r.TryMake("table/t", stacked), fault.Invalid, "has a default", "frames")
}
