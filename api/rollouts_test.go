package api_test

import (
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
)

const (
	rollouts = `{"capacity": 64, "ragged": {"tokens": {"capacity": 4096, "max": 2000}},
		"fields": {"ids": {"dtype": "int64", "ragged": "tokens"}, "ref": {"dtype": "int64", "ragged": "tokens", "late": true},
			"text": {"dtype": "string", "default": "none"}, "reward": {"dtype": "float32", "late": true}},
		"groups": {"size": 2, "min": 1, "timeout": "20m", "max_open": 20},
		"consumers": {"score": {"needs": [], "lease": "10m", "attempts": 2}, "train": {"by": "group"}}}`
	twoRollouts = `[{"ids": [1, 2, 3], "text": "<b>é"}, {"ids": [], "text": "NaN"}]`
)

func TestRowsOfJSONMayEachLeaveOutLateFieldsAndDefaults(t *testing.T) {
	s := serve(t, api.Config{}, rollouts)
	s.call("POST /v1/tables/t/append", `{"ids": [1, 2], "reward": null} {"ids": [3], "ref": [9], "text": "NaN", "reward": 5}`).has("_id", "[0,1]")
	scan := s.call("POST /v1/tables/t/scan", "").has("ids", "[[1,2],[3]]", "ref", "[[0,0],[9]]", "text", `["none","NaN"]`, "reward", "[0.0,5.0]",
		"_length.tokens", "[2,1]", "_length.text", "[4,3]", "_has.ref", "[false,true]", "_has.reward", "[false,true]")

	var columns []string // a reply goes back in as it came
	for _, name := range strings.Fields("ids ref text reward _length.tokens _length.text _has.ref _has.reward") {
		columns = append(columns, `"`+name+`": `+scan.value(name))
	}
	s.call("POST /v1/tables/t/append", "{"+strings.Join(columns, ",")+"}").has("_id", "[2,3]")
	s.call("POST /v1/tables/t/scan?from=2&fields=ref", "").has("ref", "[[0,0],[9]]", "_has.ref", "[false,true]", "text", "", "_length.text", "")

	s.call("POST /v1/tables/t/update", `{"_id": 0, "ref": [7, 8]}`).has("ref", "[[0,0]]", "_has.ref", "[false]")
	s.call("POST /v1/tables/t/update", `{"_id": 0, "reward": null}`).refused(422, "invalid", `"reward"`, "null")
	s.call("POST /v1/tables/t/update", `[{"_id": 0, "reward": 1}, {"_id": 2}]`).refused(422, "invalid", `"reward" is missing`)
	s.call("POST /v1/tables/t/append", `{"ids": [[1], [2]], "text": ["a", "\ud800"]}`).refused(422, "invalid", `"text"[1]`)
	s.call("GET /v1/tables/t", "").has("size", "4")
}

func TestAnEmptyListIsARowOnlyBesideOtherFields(t *testing.T) {
	s := serve(t, api.Config{}, `{"capacity": 8, "ragged": {"t": {"capacity": 8}},
		"fields": {"xy": {"dtype": "int8", "shape": [2], "ragged": "t"}, "tag": {"dtype": "int8", "default": 0}}}`)
	for _, c := range [][2]string{{`{"xy": []}`, "[]"}, {`{"xy": [], "tag": 1}`, "[0]"}, {`{"xy": [[1, 2]]}`, "[1]"}, {`{"xy": [[], [[3, 4]]]}`, "[2,3]"}} {
		s.call("POST /v1/tables/t/append", c[0]).has("_id", c[1])
	}
	s.call("POST /v1/tables/t/scan", "").has("xy", "[[],[[1,2]],[],[[3,4]]]")
	s.call("POST /v1/tables/t/scan?from=9", "").has("xy", "[]", "_length.t", "[]")
}

func TestWindowsOfJSONAreListsOfRows(t *testing.T) {
	s := serve(t, api.Config{}, `{"capacity": 8, "ragged": {"t": {"capacity": 8}}, "episodes": {"truncated": ""}, "sequence": {"length": 2},
		"fields": {"ids": {"dtype": "int8", "ragged": "t"}, "text": {"dtype": "string"}, "terminated": {"dtype": "bool"}}}`)
	s.call("POST /v1/tables/t/append", `{"ids": [[], [1, 2]], "text": ["a", ""], "terminated": [0, 1], "_stream": [0, 0]}`).is(200)
	s.call("POST /v1/tables/t/sample?n=2", `{"_id": [[0, 1]], "ids": [[[], [3, 4]]]}`).
		has("ids", "[[[],[3,4]],[[],[3,4]]]", "text", `[["a",""],["a",""]]`, "_length.t", "[[0,2],[0,2]]")
}

func TestAGraphHasRaggedValuesEndToEnd(t *testing.T) {
	s := serve(t, api.Config{}, rollouts)
	s.call("PUT /v1/tables/best", `{"capacity": 8, "ragged": {"x": {"capacity": 64}},
		"fields": {"ids": {"dtype": "int64", "ragged": "x"}, "said": {"dtype": "string"}}}`).is(201)
	s.call("PUT /v1/graphs/score", `{"nodes": [
		{"id": "b", "op": "consume", "table": "t", "consumer": "score", "n": 2},
		{"id": "ref", "op": "mul", "in": ["b.ids", 10]},
		{"id": "reward", "op": "cast", "in": ["b._length.tokens"], "dtype": "float32"},
		{"id": "done", "op": "ack", "table": "t", "consumer": "score",
			"in": {"_id": "b._id", "_lease": "b._lease", "ref": "ref", "_length.tokens": "b._length.tokens", "reward": "reward"}}],
		"outputs": {"ids": "b.ids", "_length.tokens": "b._length.tokens", "found": "done._found"}}`).is(201)
	s.call("PUT /v1/graphs/keep", `{"nodes": [
		{"id": "b", "op": "sample", "table": "t", "n": 2, "replace": false},
		{"id": "put", "op": "append", "table": "best", "in": {"ids": "b.ref", "_length.x": "b._length.tokens", "said": "b.text", "_length.said": "b._length.text"}}],
		"outputs": {}}`).is(201)
	s.call("POST /v1/tables/t/append", twoRollouts).is(200)
	s.call("POST /v1/graphs/score/run", "").has("ids", "[1,2,3]", "_length.tokens", "[3,0]", "found", "[true,true]")
	s.call("POST /v1/tables/t/scan", "").has("ref", "[[10,20,30],[]]", "reward", "[3.0,0.0]")
	s.call("POST /v1/graphs/keep/run", "").is(200)
	kept := s.call("POST /v1/tables/best/scan", "")
	if got := kept.value("ids") + kept.value("said"); got != `[[10,20,30],[]]["<b>é","NaN"]` && got != `[[],[10,20,30]]["NaN","<b>é"]` {
		t.Errorf("the graph kept %s", got)
	}
}

func TestAGraphExpiresGroupsOnlyIfItCommits(t *testing.T) {
	s := serve(t, api.Config{}, rollouts)
	s.call("PUT /v1/graphs/advance", `{"inputs": {"version": {"dtype": "int64"}, "ok": {"dtype": "bool"}}, "nodes": [
		{"id": "old", "op": "expire", "table": "t", "below": "version"},
		{"id": "new", "op": "open", "table": "t", "version": "version"},
		{"id": "guard", "op": "check", "in": ["ok"], "message": "no"}], "outputs": {"group": "new._group"}}`).is(201)
	s.call("POST /v1/tables/t/append?version=1", twoRollouts).is(200)
	s.call("POST /v1/graphs/advance/run", `{"version": 2, "ok": false}`).refused(409, "aborted")
	s.call("POST /v1/tables/t/append?version=1", twoRollouts).has("_id", "[2,3]")
	s.call("POST /v1/graphs/advance/run", `{"version": 2, "ok": true}`).has("group", "[2]")
	s.call("GET /v1/tables/t", "").has("size", "0")
	s.call("POST /v1/tables/t/open?version=1", "").refused(409, "aborted", "stale")
}
