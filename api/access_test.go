package api_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
)

const (
	ranked  = `{"capacity": 64, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "prioritized"}}`
	leased  = `{"capacity": 64, "fields": {"x": {"dtype": "int64"}}, "groups": {"size": 1}, "consumers": {"c": {"lease": "1h"}}}`
	counter = `{"dtype": "int64"}`
)

// tokens has each role's name for a token that reaches everything, and its initial for one limited to t, g and v.
var tokens = []string{"append", "read", "train", "admin", "A", "R", "T", "M"}

func as(token string) []string { return []string{"Authorization", "Bearer secret-of-" + token} }

func graphOf(nodes string) string { return `{"nodes": [` + nodes + `], "outputs": {}}` }

// nested puts a node in a branch that is never taken, of a loop that never runs.
func nested(node string) string {
	return graphOf(`{"id": "w", "op": "while", "state": {"i": 0}, "test": {"nodes": [], "outputs": {"continue": false}},
		"body": {"nodes": [{"id": "c", "op": "cond", "if": true, "then": {"nodes": [], "outputs": {}}, "else": ` + graphOf(node) + `}],
		"outputs": {"i": "w.i"}}}`)
}

const (
	appendNode = `{"id": "n", "op": "append", "table": "t", "in": {"x": [1]}}`
	sampleNode = `{"id": "n", "op": "sample", "table": "t", "n": 1}`
)

// guardedService has the tables t, u, q (a queue), paced, and g and h (with groups and a consumer), the variables v and w, and a graph for each op.
func guardedService(t *testing.T) *service {
	var config api.Config
	for i, name := range tokens {
		d := access.Definition{Secret: "secret-of-" + name, Role: tokens[i%4]}
		if i >= 4 {
			d.Tables, d.Variables = []string{"t", "new", "spare", "g"}, []string{"v"}
		}
		if err := config.Tokens.Add(name, d); err != nil {
			t.Fatal(err)
		}
	}
	s := serve(t, config, ranked)
	s.handler.Start(sourceMap{"actors": map[string]string{"table": "u"}, "critics": map[string]string{"graph": "append"}},
		snapshotFunc(func() (any, error) { return 0, nil }))
	for _, made := range [][2]string{
		{"tables/u", ranked}, {"tables/q", strings.Replace(queue, "8", "64", 1)}, {"tables/paced", ranked}, {"variables/v", counter}, {"variables/w", counter},
		{"tables/g", leased}, {"tables/h", leased},
		{"graphs/append", nested(appendNode)},
		{"graphs/sample", nested(sampleNode)},
		{"graphs/size", nested(`{"id": "n", "op": "size", "table": "t"}`)},
		{"graphs/scan", nested(`{"id": "n", "op": "scan", "table": "t"}`)},
		{"graphs/get", nested(`{"id": "n", "op": "get", "table": "u", "in": {"_id": [0]}}`)},
		{"graphs/update", nested(`{"id": "n", "op": "update", "table": "t", "in": {"_id": [0], "_priority": [1]}}`)},
		{"graphs/remove", nested(`{"id": "n", "op": "remove", "table": "t", "in": {"_id": [-1]}}`)},
		{"graphs/rerank", nested(`{"id": "n", "op": "sample", "table": "t", "n": 1, "in": {"_id": [0], "_priority": [1]}}`)},
		{"graphs/take", nested(`{"id": "n", "op": "sample", "table": "q", "n": 1}`)},
		{"graphs/open", nested(`{"id": "n", "op": "open", "table": "g"}`)},
		{"graphs/seal", nested(`{"id": "n", "op": "seal", "table": "h", "in": {"_group": [0]}}`)},
		{"graphs/consume", nested(`{"id": "n", "op": "consume", "table": "g", "consumer": "c", "n": 1}`)},
		{"graphs/ack", nested(`{"id": "n", "op": "ack", "table": "g", "consumer": "c", "in": {"_id": [0], "_lease": [1]}}`)},
		{"graphs/expire", nested(`{"id": "n", "op": "expire", "table": "g", "below": 1}`)},
		{"graphs/read", nested(`{"id": "n", "op": "read", "variable": "v"}`)},
		{"graphs/assign", nested(`{"id": "n", "op": "assign", "variable": "v", "in": [1]}`)},
		{"graphs/add", nested(`{"id": "n", "op": "assign_add", "variable": "w", "in": [1]}`)},
	} {
		s.call("PUT /v1/"+made[0], made[1], as("admin")...).is(201)
	}
	for _, table := range []string{"t", "u", "q", "paced", "g", "h"} {
		s.call("POST /v1/tables/"+table+"/append", `{"x": [`+strings.Repeat("7,", 31)+`7]}`, as("admin")...).is(200)
	}
	s.call("PATCH /v1/tables/paced", `{"rate_limit": {"samples_per_insert": 1, "tolerance": 100}}`, as("admin")...).is(200)
	return s
}

type deed struct{ line, body, allowed string }

const (
	everyone  = "append read train admin A R T M"
	appenders = "append train admin A T M"
	readers   = "read train admin R T M"
	trainers  = "train admin T M"
)

// runs are the data routes, and the tokens that may use each.
var runs = []deed{
	{"POST /v1/tables/t/append", `{"x": 1}`, appenders},
	{"POST /v1/tables/u/append", `{"x": 1}`, "append train admin"},
	{"POST /v1/tables/t/sample?n=1", "", readers},
	{"POST /v1/tables/u/sample?n=1", "", "read train admin"},
	{"POST /v1/tables/t/sample?n=1", `{"_id": 0, "_priority": 2}`, trainers},
	{"POST /v1/tables/q/sample?n=1", "", "train admin"},
	{"POST /v1/tables/paced/sample?n=1", "", "train admin"},
	{"POST /v1/tables/t,t/mix?n=1", "", readers},
	{"POST /v1/tables/t,u/mix?n=1", "", "read train admin"},
	{"POST /v1/tables/t,t/mix?n=1", `{"_id": [0], "_table": [1], "_priority": [2]}`, trainers},
	{"POST /v1/tables/t,q/mix?n=1", "", "train admin"},
	{"POST /v1/tables/paced,t/mix?n=1", "", "train admin"},
	{"POST /v1/tables/q/scan", "", "read train admin"},
	{"POST /v1/tables/t/get", `{"_id": 0}`, readers},
	{"POST /v1/tables/t/update", `{"_id": 0, "x": 2}`, trainers},
	{"POST /v1/tables/t/remove", `{"_id": -1}`, trainers},
	{"POST /v1/tables/g/open", "", appenders},
	{"POST /v1/tables/h/open", "", "append train admin"},
	{"POST /v1/tables/g/seal", `{"_group": 32}`, appenders},
	{"POST /v1/tables/h/seal", `{"_group": 32}`, "append train admin"},
	{"POST /v1/tables/g/consume?consumer=c&n=1", "", trainers},
	{"POST /v1/tables/h/consume?consumer=c&n=1", "", "train admin"},
	{"POST /v1/tables/g/renew?consumer=c", `{"_id": 0, "_lease": 1}`, trainers},
	{"POST /v1/tables/h/renew?consumer=c", `{"_id": 0, "_lease": 1}`, "train admin"},
	{"POST /v1/tables/g/release?consumer=c", `{"_id": 0, "_lease": 1}`, trainers},
	{"POST /v1/tables/h/release?consumer=c", `{"_id": 0, "_lease": 1}`, "train admin"},
	{"POST /v1/tables/g/ack?consumer=c", `{"_id": 0, "_lease": 1}`, trainers},
	{"POST /v1/tables/h/ack?consumer=c", `{"_id": 0, "_lease": 1}`, "train admin"},
	{"POST /v1/tables/g/remove", `{"_group": 0}`, trainers},
	{"POST /v1/tables/g/expire?below=1", "", trainers},
	{"POST /v1/tables/h/expire?below=1", "", "train admin"},
	{"POST /v1/graphs/open/run", "", appenders},
	{"POST /v1/graphs/seal/run", "", "append train admin"},
	{"POST /v1/graphs/consume/run", "", trainers},
	{"POST /v1/graphs/ack/run", "", trainers},
	{"POST /v1/graphs/expire/run", "", trainers},
	{"GET /v1/variables/v", "", "A " + readers},
	{"GET /v1/variables/w", "", "read train admin"},
	{"POST /v1/variables/v/assign", `{"value": 1}`, trainers},
	{"POST /v1/graphs/append/run", "", appenders},
	{"POST /v1/graphs/sample/run", "", readers},
	{"POST /v1/graphs/size/run", "", everyone},
	{"POST /v1/graphs/scan/run", "", readers},
	{"POST /v1/graphs/get/run", "", "read train admin"},
	{"POST /v1/graphs/update/run", "", trainers},
	{"POST /v1/graphs/remove/run", "", trainers},
	{"POST /v1/graphs/rerank/run", "", trainers},
	{"POST /v1/graphs/take/run", "", "train admin"},
	{"POST /v1/graphs/read/run", "", "A " + readers},
	{"POST /v1/graphs/assign/run", "", trainers},
	{"POST /v1/graphs/add/run", "", "train admin"},
	{"POST /v1/tables/t/clear", "", "admin M"},
}

func (d deed) allows(token string) bool { return slices.Contains(strings.Fields(d.allowed), token) }

// state is all that a request could change.
func (s *service) state() (all string) {
	for _, line := range []string{"GET /v1/tables", "GET /v1/variables", "GET /v1/graphs", "POST /v1/tables/t/scan", "GET /v1/variables/v"} {
		all += s.call(line, "", as("admin")...).is(200).body
	}
	return ages.ReplaceAllString(all, "")
}

var ages = regexp.MustCompile(`"oldest_open":[^,}]*|"lacks":"[^"]*"`)

func TestEachTokenMayDoWhatItsRoleAndReachAllow(t *testing.T) {
	s := guardedService(t)
	s.checkDeeds(slices.Concat(runs, []deed{
		{"GET /v1/tables/t", "", everyone},
		{"GET /v1/tables/u", "", "append read train admin"},
		{"GET /v1/graphs/update", "", trainers},
		{"PUT /v1/tables/t", ranked, everyone},
		{"PUT /v1/tables/u", ranked, "append read train admin"},
		{"PUT /v1/graphs/sample", nested(sampleNode), readers},
		{"PATCH /v1/tables/t", `{"min_size": 2}`, "admin M"},
		{"PATCH /v1/tables/u", `{"min_size": 2}`, "admin"},
		{"PUT /v1/tables/new", ranked, "M admin"},
		{"POST /v1/tables/t/copy?to=t", `{"capacity": 99}`, "M admin"},
		{"POST /v1/tables/t/copy?to=fork", "", "admin"},
		{"POST /v1/tables/u/copy?to=u", `{"capacity": 99}`, "admin"},
		{"POST /v1/tables/u/copy?to=spare", "", "admin"},
		{"PUT /v1/variables/new", counter, "admin"},
		{"PUT /v1/graphs/new", nested(appendNode), "admin M"},
		{"PUT /v1/graphs/far", nested(`{"id": "n", "op": "size", "table": "u"}`), "admin"},
		{"DELETE /v1/graphs/add", "", "admin"},
		{"DELETE /v1/variables/w", "", "admin"},
		{"GET /v1/sources/actors", "", "read train admin"},
		{"GET /v1/sources/critics", "", "read train admin T M"},
		{"POST /v1/sources/actors/rewind", `{"offset": 0}`, "admin"},
		{"POST /v1/sources/critics/rewind", `{"offset": 0}`, "admin M"},
		{"GET /v1/tables/u/statistics", "", "read train admin"},
		{"POST /v1/snapshot", "", "admin"},
	}))
}

// checkDeeds tries each deed with every token.
func (s *service) checkDeeds(deeds []deed) {
	t := s.t
	for _, d := range deeds {
		before := s.state()
		for _, token := range tokens {
			if d.allows(token) {
				continue
			}
			if r := s.call(d.line, d.body, as(token)...); r.status != 403 || r.value("code") != `"forbidden"` {
				t.Errorf("%s %s as %s: got %d %s, want 403", d.line, d.body, token, r.status, r.body)
			}
		}
		if s.state() != before {
			t.Errorf("%s: a refused request changed something", d.line)
		}
		for _, token := range strings.Fields(d.allowed) {
			if r := s.call(d.line, d.body, as(token)...); r.status >= 300 {
				t.Errorf("%s %s as %s: got %d %s, want success", d.line, d.body, token, r.status, r.body)
			}
		}
	}
}

func TestATokenLearnsNothingOfWhatLiesBeyondItsReach(t *testing.T) {
	s := guardedService(t)
	for token, want := range map[string][]string{
		"A":      {"g t", "v", "append open read size"},
		"R":      {"g t", "v", "read sample scan size"},
		"append": {"g h paced q t u", "v w", "append open seal size"},
	} {
		for i, collection := range []string{"tables", "variables", "graphs"} {
			var listed []struct{ Name string }
			if err := json.Unmarshal([]byte(s.call("GET /v1/"+collection, "", as(token)...).value(collection)), &listed); err != nil {
				t.Fatal(err)
			}
			if got := strings.NewReplacer("{", "", "}", "").Replace(fmt.Sprint(listed)); got != "["+want[i]+"]" {
				t.Errorf("%s sees the %s %s, want %s", token, collection, got, want[i])
			}
		}
		s.call("GET /v1/sources", "", as(token)...).has("sources", "[]")
	}
	for _, request := range [][2]string{
		{"GET /v1/tables/NAME", ""}, {"PUT /v1/tables/NAME", floats}, {"DELETE /v1/tables/NAME", ""},
		{"POST /v1/tables/NAME/copy?to=new", ""}, {"POST /v1/tables/t/copy?to=NAME", ""}, {"POST /v1/tables/NAME/append", `{"y": 1}`},
		{"PUT /v1/graphs/probe", graphOf(`{"id": "n", "op": "append", "table": "NAME", "in": {"y": 1}}`)},
	} {
		ask := func(name string) string {
			r := s.call(strings.ReplaceAll(request[0], "NAME", name), strings.ReplaceAll(request[1], "NAME", name), as("M")...)
			return strings.ReplaceAll(r.refused(403, "forbidden").hasHeader("Replayring-Epoch", "").body, name, "")
		}
		if present, absent := ask("paced"), ask("absent"); present != absent {
			t.Errorf("%s: got %s for a table that exists, and %s for none", request[0], present, absent)
		}
	}
	if r := s.call("GET /metrics", "", as("R")...); strings.Contains(r.body, "paced") {
		t.Error("the metrics name a table beyond the token's reach")
	}
}

func TestTokensDoNotShareWriters(t *testing.T) {
	s := guardedService(t)
	s.call("POST /v1/tables/q/update", `{"_id": [0, 1], "x": [100, 101]}`, as("admin")...).is(200)
	for range 2 {
		s.call("POST /v1/tables/q/sample?n=1&writer=w&seq=9", "", as("train")...).has("x", "[100]")
		s.call("POST /v1/tables/q/sample?n=1&writer=w&seq=9", "", as("admin")...).has("x", "[101]")
		s.call("POST /v1/tables/q/sample?n=1&writer=w&seq=9", "", as("read")...).refused(403, "forbidden")
		s.call("POST /v1/tables/q/append?writer=w&seq=0", `{"x": 1}`, as("append")...).has("_id", "[32]")
	}
}

func TestAWithdrawnSeqIsNeverApplied(t *testing.T) {
	s := guardedService(t)
	withdraw := func(token, seq string) reply { return s.call("POST /v1/writers/w/withdraw?seq="+seq, "", as(token)...) }
	add := func(token, seq string) reply {
		return s.call("POST /v1/tables/t/append?writer=w&seq="+seq, `{"x": 1}`, as(token)...)
	}
	withdraw("train", "0").has("applied", "false")
	if got := add("train", "0").refused(409, "conflict", "withdrawn").value("applied"); got != "false" {
		t.Errorf("applied is %s, want false", got)
	}
	add("append", "0").has("_id", "[32]") // another token's writer
	add("train", "1").has("_id", "[33]")
	withdraw("train", "1").has("applied", "true")
	add("train", "1").has("_id", "[33]")
	withdraw("read", "1").has("applied", "false")
	withdraw("train", "-1").refused(422, "invalid", "seq")
	s.call("POST /v1/writers/w@append/withdraw?seq=1", "", as("train")...).refused(422, "invalid", "writer")
}

func TestATokenGuardsAllButHealth(t *testing.T) {
	s := serve(t, api.Config{Token: "sesame"}, floats)
	s.call("GET /healthz", "").is(200)
	s.call("GET /readyz", "").is(200)
	for _, line := range []string{
		"GET /v1/tables", "DELETE /v1/tables/t", "POST /v1/tables/t/scan", "GET /v1/sources", "POST /v1/snapshot", "GET /metrics", "GET /v1/waiters", "GET /v1/local",
	} {
		for _, credential := range []string{"", "sesame", "Basic sesame", "Bearer", "Bearer sesam", "Bearer sesame2"} {
			s.call(line, "", "Authorization", credential).refused(401, "unauthorized").hasHeader("WWW-Authenticate", "Bearer")
		}
	}
	for _, credential := range []string{"Bearer sesame", "bearer  sesame"} {
		s.call("GET /v1/tables/t", "", "Authorization", credential, "Host", "any.example").is(200)
	}
}

func TestAForeignWebPageCannotWrite(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("POST /v1/tables/t/append", `{"x": 1}`, "Sec-Fetch-Site", "cross-site").refused(403, "forbidden")
	s.call("DELETE /v1/tables/t", "", "Origin", "https://elsewhere.example").refused(403, "forbidden")
	s.call("POST /v1/tables/t/append", `{"x": 2}`, "Origin", s.url).has("_id", "[0]")
	s.call("GET /v1/tables/t", "", "Origin", "https://elsewhere.example").hasHeader("Access-Control-Allow-Origin", "")
}

func TestAReboundNameCanNeitherReadNorWrite(t *testing.T) {
	s := serve(t, api.Config{Hosts: []string{"replay.example"}}, floats)
	for _, host := range []string{"elsewhere.example:7420", "127.0.0.1.elsewhere.example", "localhost.elsewhere.example", "a.replay.example"} {
		for _, line := range []string{"GET /v1/tables", "POST /v1/tables/t/scan", "DELETE /v1/tables/t", "GET /metrics", "POST /v1/local"} {
			s.call(line, "", "Host", host, "Origin", "http://"+host).refused(403, "forbidden", "--allow-host")
		}
		s.call("GET /readyz", "", "Host", host).is(http.StatusOK)
	}
	for _, host := range []string{"localhost", "LocalHost.:7420", "127.0.0.1:1", "[::1]:7420", "192.0.2.1", "Replay.example:80"} {
		s.call("GET /v1/tables/t", "", "Host", host).is(200)
	}
	serve(t, api.Config{Hosts: []string{"*"}}, floats).call("GET /v1/tables/t", "", "Host", "elsewhere.example").is(200)
}

func TestAGrantCostsARunNoAllocation(t *testing.T) {
	var known access.Tokens
	if err := known.Add("a", access.Definition{Secret: strings.Repeat("s", 64), Role: "read", Tables: []string{"t"}}); err != nil {
		t.Fatal(err)
	}
	program, err := serve(t, api.Config{}, floats).engine.Program(graph.Table, "t", "sample")
	if err != nil {
		t.Fatal(err)
	}
	secret := strings.Repeat("s", 64)
	if allocs := testing.AllocsPerRun(100, func() {
		if grant, found := known.Find(secret); !found || program.Permit(grant) != nil {
			t.Error("the token was refused")
		}
	}); allocs > 0 {
		t.Errorf("got %v allocations", allocs)
	}
}
