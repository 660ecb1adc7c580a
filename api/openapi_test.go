package api_test

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/go-chi/chi/v5"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/access"
)

func init() { openapi3filter.RegisterBodyDecoder(binary, openapi3filter.FileBodyDecoder) }

// contract holds a service's traffic against the document that it serves.
type contract struct {
	*service
	document *openapi3.T
	seen     map[string]bool // "METHOD pattern" with a status, or with a parameter that was accepted
}

func contractOf(s *service) *contract {
	var served any
	s.call("GET /openapi.json", "").is(200).into(&served)
	closeObjects(served)
	text, err := json.Marshal(served)
	s.succeed(err)
	document, err := openapi3.NewLoader().LoadFromData(text)
	s.succeed(err)
	s.succeed(document.Validate(s.t.Context()))
	return &contract{s, document, map[string]bool{}}
}

// closeObjects makes a member that the document lacks an error. As served, it leaves room for later ones.
func closeObjects(value any) {
	object, _ := value.(map[string]any)
	if object["properties"] != nil && object["additionalProperties"] == nil {
		object["additionalProperties"] = false
	}
	for _, member := range object {
		closeObjects(member)
	}
}

// operation is a route as the document has it.
type operation struct {
	*openapi3.Operation
	method, pattern string
	query           []string
}

func (o operation) String() string { return o.method + " " + o.pattern }

func (c *contract) operations() (all []operation) {
	for pattern, item := range c.document.Paths.Map() {
		for method, op := range item.Operations() {
			o := operation{Operation: op, method: method, pattern: pattern}
			for _, parameter := range slices.Concat(item.Parameters, op.Parameters) {
				if parameter.Value.In == openapi3.ParameterInQuery {
					o.query = append(o.query, parameter.Value.Name)
				}
			}
			all = append(all, o)
		}
	}
	return all
}

// mismatch says how a reply, or a request that succeeded, departs from the document.
func (c *contract) mismatch(line, body string, got reply) error {
	method, target, _ := strings.Cut(line, " ")
	request := httptest.NewRequest(method, target, strings.NewReader(body))
	switch {
	case strings.HasSuffix(request.URL.Path, "/publish"):
		request.Header.Set("Content-Type", binary)
	case strings.HasPrefix(body, "RRINGCKP"):
		request.Header.Set("Content-Type", "application/octet-stream")
	case body != "":
		request.Header.Set("Content-Type", "application/json")
	}
	pattern := c.handler.Routes().Find(chi.NewRouteContext(), method, request.URL.Path)
	item := c.document.Paths.Value(pattern)
	input := &openapi3filter.RequestValidationInput{
		Request: request, PathParams: map[string]string{},
		Route:   &routers.Route{Spec: c.document, PathItem: item, Method: method, Operation: item.GetOperation(method)},
		Options: &openapi3filter.Options{AuthenticationFunc: openapi3filter.NoopAuthenticationFunc, SkipSettingDefaults: true},
	}
	if at := slices.Index(strings.Split(pattern, "/"), "{name}"); at >= 0 {
		input.PathParams["name"] = strings.Split(request.URL.Path, "/")[at]
	}
	c.seen[fmt.Sprintln(method, pattern, got.status)] = true
	if got.status < 400 {
		if input.Route.Operation.Responses.Status(got.status) == nil {
			return fmt.Errorf("the status %d is not in the document", got.status)
		}
		if err := openapi3filter.ValidateRequest(c.t.Context(), input); err != nil {
			return err
		}
		for name := range request.URL.Query() {
			c.seen[fmt.Sprintln(method, pattern, name)] = true
		}
	}
	return openapi3filter.ValidateResponse(c.t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Status: got.status, Header: got.header, Body: io.NopCloser(strings.NewReader(got.body)),
		Options: &openapi3filter.Options{IncludeResponseStatus: true},
	})
}

func (c *contract) do(status int, line, body string, headers ...string) reply {
	c.t.Helper()
	got := c.call(line, body, headers...)
	if got.status != status {
		c.t.Errorf("%s: got the status %d, want %d: %.500s", line, got.status, status, got.body)
	}
	if err := c.mismatch(line, body, got); err != nil {
		c.t.Errorf("%s: %.600v", line, err)
	}
	return got
}

// checkListedParameters finds parameters that the document lacks, from the list in each route's refusal of an unknown one.
func (c *contract) checkListedParameters(existing *strings.Replacer) {
	for _, o := range c.operations() {
		if !strings.HasPrefix(o.pattern, "/v1/") || strings.HasSuffix(o.pattern, "/mix") { // a mix refers to sample for its list
			continue
		}
		var problem struct{ Detail string }
		c.succeed(json.Unmarshal([]byte(c.do(422, existing.Replace(o.String())+"?unknown=1", "").body), &problem))
		list := names(`(?:takes|are:) (.*)`, problem.Detail)
		if len(list) == 0 {
			c.t.Fatalf("%s: %q lists no parameters", o, problem.Detail)
		}
		for _, name := range names(`(\w+)`, list[0]) {
			if name != "none" && !slices.Contains(o.query, name) {
				c.t.Errorf("%s takes %s, which the document lacks", o, name)
			}
		}
	}
}

func TestTheDocumentAndTheRouterHaveTheSameRoutes(t *testing.T) {
	c := contractOf(serve(t, api.Config{}, floats))
	var routed, documented []string
	c.succeed(chi.Walk(c.handler.Routes(), func(method, pattern string, _ http.Handler, _ ...func(http.Handler) http.Handler) error {
		routed = append(routed, method+" "+pattern)
		return nil
	}))
	for _, o := range c.operations() {
		documented = append(documented, o.String())
	}
	slices.Sort(routed)
	if slices.Sort(documented); !slices.Equal(routed, documented) {
		t.Errorf("the router has\n%q\nand the document\n%q", routed, documented)
	}
}

const everyOption = `{"capacity": 16, "min_size": 1, "device": "cpu", "episodes": {"truncated": ""},
	"fields": {"obs": {"dtype": "uint8", "shape": [2, 1]}, "next_obs": {"dtype": "uint8", "shape": [2, 1]},
		"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}},
	"sampler": {"kind": "prioritized", "alpha": 0.5}, "frames": {"fields": ["obs", "next_obs"], "stack": 2},
	"rate_limit": {"samples_per_insert": 4, "tolerance": 100}, "consumers": {"fresh": {"order": "priority", "passes": 2, "hold": false}}}`

func TestRealRepliesMatchTheDocument(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("one of the routes is for shared memory, which needs Linux")
	}
	c, seq := contractOf(completeService(t, api.Config{})), 0
	// shared gives the parameters that all data routes take.
	shared := func(epoch string) string {
		seq++
		return fmt.Sprintf("?%sfields=&timeout=1s&writer=w&seq=%d&keep=true&after=w:%d", epoch, seq, seq-1)
	}
	define := func(path, definition string) (epoch string) {
		c.do(201, "PUT "+path, definition)
		return "epoch=" + c.do(200, "PUT "+path, definition).header.Get("Replayring-Epoch") + "&"
	}

	table := define("/v1/tables/t", everyOption)
	c.do(201, "PUT /v1/tables/plain", floats)
	c.do(201, "PUT /v1/tables/windows", `{"capacity": 4, "fields": {"terminated": {"dtype": "bool"}}, "episodes": {"truncated": ""}, "sequence": {"length": 2},
		"consumers": {"c": {"stride": 2}}}`)
	const row = `{"obs": [[1], [2]], "next_obs": [[2], [3]], "terminated": true, "_stream": 1, "reward": `
	c.do(200, "POST /v1/tables/t/append"+shared(table)+"&since=0", `[`+row+`1}, `+row+`"NaN"}]`)
	c.do(200, "POST /v1/tables/plain/append?offline=true", `{"x": ["Infinity", 0.5]}`)
	c.do(200, "POST /v1/tables/t/sample"+shared(table)+"&n=2&seed=-1&beta=1&normalize=table&n_step=2&gamma=0.5&totals=true&dequeue=false", "")
	c.do(200, "POST /v1/tables/t/sample?n=2&future=obs,reward&steps=obs:-1:2,reward:1&pad=edge", `{"_id": [0], "_priority": [2]}`)
	c.do(200, "POST /v1/tables/plain/sample?n=2&replace=false&newest=2", "")
	c.do(200, "POST /v1/tables/plain/sample?n=2", "", "Accept", binary)
	c.do(200, "POST /v1/tables/t,plain/mix"+shared(strings.Replace(table, "=", "=t=", 1))+"&n=2&n.1=1", `{"_id": [0], "_table": [0], "_priority": [2]}`)
	c.do(200, "POST /v1/tables/t/update"+shared(table), `{"_id": [0], "_priority": [3]}`)
	c.do(200, "POST /v1/tables/t/get"+shared(table)+"&n_step=2&gamma=0.5&steps=obs:0:2&pad=zeros", `{"_id": [0, 9]}`)
	c.do(200, "POST /v1/tables/t/scan"+shared(table)+"&from=1&n=1&newest=2&gaps=true&episode=1", "")
	c.do(200, "POST /v1/tables/t/scan", "")
	eventually(t, "a rate", func() bool { return c.call("GET /v1/tables/fed/statistics", "").value("rates") != "[]" })
	for _, name := range []string{"t", "fed", "windows"} {
		c.do(200, "GET /v1/tables/"+name+"/statistics", "")
	}
	c.do(200, "GET /v1/tables/t?"+table, "")

	grouped := define("/v1/tables/rollouts", rollouts)
	on := func(verb, query, body string) reply {
		return c.do(200, "POST /v1/tables/rollouts/"+verb+shared(grouped)+query, body)
	}
	on("open", "&n=2&version=3", "")
	on("append", "&version=3", twoRollouts)
	on("seal", "", `{"_group": [0]}`)
	leases := `{"_id": [0, 1], "_lease": ` + on("consume", "&consumer=score&n=2&at_least=1&budget=tokens:9&seed=1", "").value("_lease") + `}`
	on("renew", "&consumer=score", leases)
	on("release", "&consumer=score&failed=true", leases)
	on("ack", "&consumer=score", leases)
	c.do(200, "POST /v1/tables/rollouts/scan", "")
	on("expire", "&below=4", "")
	c.do(200, "POST /v1/tables/t/consume?consumer=fresh&n=1&n_step=2&gamma=0.5&steps=obs:0:2&pad=edge", "")
	c.do(200, "GET /v1/tables/rollouts", "")

	variable := define("/v1/variables/v", `{"dtype": "int64", "shape": [2], "value": [1, 2]}`)
	c.do(201, "PUT /v1/variables/scalar", `{"dtype": "bool"}`)
	c.do(200, "POST /v1/variables/v/assign"+shared(variable)+"&if_version=0", `{"value": [3, 4]}`)
	c.do(200, "GET /v1/variables/v?"+variable+"fields=&timeout=1s&after=-1", "")
	weights := define("/v1/variables/w", `{"tensors": [{"name": "x", "dtype": "uint8", "shape": [3]}], "metadata": {"any": "text"}}`)
	c.do(200, "POST /v1/variables/w/publish"+strings.Replace(shared(weights), "fields=&timeout=1s", "if_version=-1", 1), fileOf(3, 1))
	c.do(200, "GET /v1/variables/w/fetch?"+weights+"timeout=1s&after=-1", "")
	c.do(200, "GET /v1/variables/w/layout?"+weights, "")
	graph := define("/v1/graphs/g", `{"inputs": {"x": {"dtype": "int64", "shape": [-1]}}, "nodes": [{"id": "y", "op": "add", "in": ["x", 1]}], "outputs": {"y": "y", "one": 1}}`)
	c.do(201, "PUT /v1/graphs/empty", `{}`)
	c.do(200, "POST /v1/graphs/g/run"+shared(""), `{"x": [1]}`)
	c.do(200, "POST /v1/writers/w/withdraw?seq=0", "")
	c.do(200, "POST /v1/snapshot", "")
	c.do(200, "POST /v1/restore?replace=true&check=true&table=twin", c.do(200, "POST /v1/checkpoint", `{"tables": ["t"], "variables": []}`).body)
	for _, path := range strings.Fields(`/v1/tables /v1/variables /v1/graphs /v1/graphs/g /v1/sources /v1/sources/actors /v1/server /v1/waiters
		/v1/local /healthz /readyz /metrics /openapi.json / /static/main.js /static/icon.svg`) {
		c.do(200, "GET "+path, "")
	}
	c.do(200, "HEAD /healthz", "")
	c.do(200, "HEAD /readyz", "")
	c.do(200, "POST /v1/local", "")
	c.seen[fmt.Sprintln("POST /v1/session", c.connect(upgrading()).reply().status)] = true
	for _, to := range []string{`"offset": "earliest"`, `"offset": 3, "partitions": [0]`, `"time": "2020-01-01T00:00:00+01:00"`} {
		c.do(200, "POST /v1/sources/actors/rewind", "{"+to+"}")
	}

	c.checkListedParameters(strings.NewReplacer("tables/{name}", "tables/t", "variables/{name}/fetch", "variables/w/fetch", "variables/{name}", "variables/v",
		"graphs/{name}", "graphs/g", "sources/{name}", "sources/actors", "writers/{name}", "writers/w"))

	c.do(200, "PATCH /v1/tables/t?"+table, `{"min_size": 2, "rate_limit": null}`)
	c.do(201, "POST /v1/tables/t/copy?"+table+"to=fork", "")
	c.do(200, "POST /v1/tables/fork/copy?to=fork&altered=0", `{"capacity": 50, "sequence": null}`)
	c.do(200, "POST /v1/tables/t/remove"+shared(table), `{"_id": [0, 9]}`)
	c.do(200, "POST /v1/tables/t/clear"+shared(table), "")
	c.do(200, "GET /v1/graphs/g?"+graph, "")
	c.do(204, "DELETE /v1/graphs/g?"+graph, "")
	c.do(204, "DELETE /v1/variables/v?"+variable, "")
	c.do(204, "DELETE /v1/tables/t?"+table, "")

	for _, o := range c.operations() {
		for _, promise := range slices.Concat(o.query, slices.Collect(maps.Keys(o.Responses.Map()))) {
			if promise != "default" && !c.seen[fmt.Sprintln(o, promise)] {
				t.Errorf("%s: the document has %s, which no call here has shown", o, promise)
			}
		}
	}
}

func TestRealErrorsMatchTheDocument(t *testing.T) {
	var tokens access.Tokens
	if err := tokens.Add("reader", access.Definition{Secret: "secret-of-reader", Role: "read"}); err != nil {
		t.Fatal(err)
	}
	c, root := contractOf(newService(t, api.Config{Token: "secret-of-root", Tokens: tokens, MaxBody: 1024})), as("root")
	shown := map[string]bool{}
	refuse := func(status int, line, body string, headers ...string) {
		t.Helper()
		shown[strings.Trim(c.do(status, line, body, headers...).value("code"), `"`)] = true
	}
	refuse(503, "GET /readyz", "")
	c.handler.Start(nil, snapshotFunc(func() (any, error) { return nil, io.ErrUnexpectedEOF }))
	for _, o := range c.operations() {
		line := strings.ReplaceAll(o.String(), "{name}", "style.css")
		if open := o.Security != nil && len(*o.Security) == 0; open {
			c.do(200, line, "")
		} else {
			refuse(401, line, "")
		}
	}

	c.do(201, "PUT /v1/tables/t", floats, root...)
	c.do(201, "PUT /v1/variables/v", `{"dtype": "bool"}`, root...)
	refuse(429, "POST /v1/tables/t/sample?n=1", "", root...)
	c.do(200, "POST /v1/tables/t/append?writer=w&seq=1", `{"x": 1}`, root...)
	refuse(409, "POST /v1/tables/t/append?writer=w&seq=0", `{"x": 1}`, root...)
	refuse(400, "POST /v1/tables/t/append", `{`, root...)
	refuse(403, "POST /v1/tables/t/append", `{"x": 1}`, as("reader")...)
	refuse(404, "GET /v1/tables/u/statistics", "", root...)
	refuse(409, "PUT /v1/tables/t", queue, root...)
	refuse(409, "POST /v1/variables/v/assign?if_version=5", `{"value": true}`, root...)
	refuse(413, "POST /v1/tables/t/append", strings.Repeat(" ", 1025), root...)
	refuse(422, "POST /v1/tables/t/append", `{"y": 1}`, root...)
	refuse(500, "POST /v1/snapshot", "", root...)
	refuse(507, "PUT /v1/tables/huge", `{"capacity": 2000000000, "fields": {"x": {"dtype": "float64", "shape": [1000]}}}`, root...)
	for _, code := range c.document.Components.Schemas["Problem"].Value.Properties["code"].Value.Enum {
		if !shown[code.(string)] {
			t.Errorf("the document has the code %s, which no call here has shown", code)
		}
	}
}

func TestAWrongReplyDoesNotMatchTheDocument(t *testing.T) {
	c := contractOf(serve(t, api.Config{}, floats))
	const line = "GET /v1/tables"
	for _, change := range [][2]string{{`"size":0`, `"size":"0"`}, {`"size":0,`, ``}, {`"size":0`, `"size":0,"more":1`}} {
		got := c.do(200, line, "")
		if got.body = strings.Replace(got.body, change[0], change[1], 1); c.mismatch(line, "", got) == nil {
			t.Errorf("%s passes", got.body)
		}
	}
}
