package graph_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// raggedTables returns a rig with the tables demos, on the host, and online, which has groups and a late reward. Each can draw only one row.
func raggedTables(t *testing.T) *graphtest.Rig {
	const shared = `"ids": {"dtype": "int32", "ragged": "t"}, "text": {"dtype": "string"}`
	r := graphtest.New(t)
	r.Make("table/demos", `{"capacity": 8, "device": "cpu", "ragged": {"t": {"capacity": 16, "max": 2}},
		"fields": {`+shared+`, "reward": {"dtype": "float32"}, "author": {"dtype": "string"}}}`)
	r.Make("table/online", `{"capacity": 8, "ragged": {"t": {"capacity": 16}}, "groups": {"size": 2},
		"fields": {`+shared+`, "reward": {"dtype": "float32", "late": true}, "ref": {"dtype": "int32", "ragged": "t", "late": true}}}`)
	r.Do("table/demos/append", `{"ids": [1], "text": "", "reward": 1, "author": "me"}`)
	r.Do("table/online/append?version=4", `[{"ids": [9], "text": "unscored"}, {"ids": [2, 3, 4], "text": "é", "reward": 5, "ref": [0, 0, 0]}]`)
	return r
}

func TestAMixJoinsRaggedRowsEndToEnd(t *testing.T) {
	r := raggedTables(t)
	got := r.Do("table/online,demos,online/mix?n=1&n.1=2", "")
	r.Match(got, `{"ids": [[2, 3, 4], [1], [1], [2, 3, 4]], "text": ["é", "", "", "é"], "reward": [5, 1, 1, 5],
		"_length.t": [3, 1, 1, 3], "_length.text": [2, 0, 0, 2], "_has.reward": [true, true, true, true], "_table": [0, 1, 1, 2]}`)
	for _, name := range []string{"author", "_length.author", "ref", "_has.ref", "_group", "_version"} {
		if _, given := got[name]; given {
			t.Errorf("the batch has %s, which only one table does", name)
		}
	}
	r.Expect("table/online,online/mix?n=1&fields=ref", "", `{"ref": [[0, 0, 0], [0, 0, 0]], "_has.ref": [true, true], "_group": [0, 0], "_version": [4, 4]}`)
	r.Expect("table/demos,online/mix?n=1&fields=_length.t", "", `{"_length.t": [1, 3]}`)
	r.Expect("table/demos,online/mix?n=0", "", `{"ids": [], "text": [], "_length.t": []}`)
	r.Expect("table/demos,online/mix?n=1&n.1=0", "", `{"ids": [[1]], "text": [""]}`)
}

func TestAMixsUpdateTakesRaggedRows(t *testing.T) {
	r := raggedTables(t)
	// The first row is longer than demos allows, which must not matter to online.
	r.Expect("table/demos,online/mix?n=1", `{"_id": [1, 0], "_table": [1, 0], "ids": [[7, 8, 9], [6]]}`, `{"ids": [[6], [7, 8, 9]]}`)
	r.Refuse("table/demos,online/mix?n=1", `{"_id": [0, 1], "_table": [0, 1], "ids": [[5], [5]]}`, fault.Invalid, `"online"`, "length")
	r.Expect("table/demos/scan", "", `{"ids": [[6]]}`)
}

func TestAMixRefusesFieldsOfDifferentForms(t *testing.T) {
	r := raggedTables(t)
	for i, c := range [][3]string{
		{"ids", `{"dtype": "int32"}`, `"ids" is ragged on the axis "t" in table "demos", and of a fixed shape`},
		{"ids", `{"dtype": "int32", "ragged": "u"}`, `and ragged on the axis "u"`},
		{"text", `{"dtype": "uint8", "ragged": "u"}`, `"text" is a string in table "demos"`},
	} {
		r.Make(fmt.Sprint("table/t", i), fmt.Sprintf(`{"capacity": 1, "ragged": {"u": {"capacity": 1}}, "fields": {%q: %s, "more": {"dtype": "bool", "ragged": "u"}}}`, c[0], c[1]))
		path := fmt.Sprintf("table/demos,t%d/mix?n=1", i)
		r.Refuse(path, "", fault.Invalid, c[2])
		r.Refuse(path+"&fields=", fmt.Sprintf(`{"_id": [], "_table": [], %q: []}`, c[0]), fault.Invalid, c[2])
	}
}
