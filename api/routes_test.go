package api_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

func TestDefinitionsAreMadeOnceListedAndRemoved(t *testing.T) {
	for collection, definition := range map[string][2]string{
		"tables":    {floats, queue},
		"variables": {`{"dtype": "int64"}`, `{"dtype": "int32"}`},
		"graphs":    {`{"nodes": [], "outputs": {"y": 1}}`, `{"nodes": [], "outputs": {"y": 2}}`},
	} {
		t.Run(collection, func(t *testing.T) {
			s, path := newService(t, api.Config{}), " /v1/"+collection
			s.handler.Start(nil, nil)
			s.call("GET"+path, "").has(collection, "[]")
			made := s.call("PUT"+path+"/a", definition[0]).is(201)
			s.call("PUT"+path+"/%61", "\ufeff"+definition[0]).has("name", `"a"`)
			s.call("PUT"+path+"/a", definition[1]).refused(409, "conflict")
			s.call("PUT"+path+"/b", `{`).refused(400, "malformed")
			s.call("PUT"+path+"/..%2Fb", definition[0]).refused(422, "invalid", "../b")
			s.call("GET"+path+"/", "").has(collection, "["+strings.TrimSpace(made.body)+"]")
			s.call("DELETE"+path+"/a", "").is(204)
			s.call("DELETE"+path+"/a", "").refused(404, "not_found")
			s.call("GET"+path+"/a", "").refused(404, "not_found", `"a"`)
		})
	}
}

func TestEveryTableVerbHasARoute(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("POST /v1/tables/t/append", `{"x": [1, 2]}`).has("_id", "[0,1]")
	s.call("POST /v1/tables/t/update", `{"_id": [1, 7], "x": [5, 6]}`).has("x", "[2.0,0.0]", "_found", "[true,false]")
	s.call("POST /v1/tables/t/get", `{"_id": 1}`).has("x", "[5.0]")
	s.call("POST /v1/tables/t/sample?n=2&newest=1", "").has("x", "[5.0,5.0]")
	s.call("POST /v1/tables/t/scan?n=1", "").has("x", "[1.0]")
	s.call("GET /v1/tables/t", "").has("size", "2", "sampled", "2")
	s.call("PATCH /v1/tables/t", `{"min_size": 3}`).has("min_size", "3")
	s.call("POST /v1/tables/t/sample?n=1", "").refused(429, "not_ready", "2", "3").hasHeader("Retry-After", "1")
	s.call("POST /v1/tables/t/clear", "").is(200)
	s.call("POST /v1/tables/t/scan", "").has("x", "[]")
}

func TestZeroRowsAreANoOp(t *testing.T) {
	s := serve(t, api.Config{}, `{"capacity": 2, "fields": {"x": {"dtype": "uint8", "shape": [3]}}}`)
	for _, body := range []string{`{"x": []}`, `[]`} {
		s.call("POST /v1/tables/t/append", body).has("_id", "[]")
	}
	s.call("GET /v1/tables/t", "").has("appended", "0")
}

func TestVariablesAndGraphsHaveRoutes(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("PUT /v1/variables/v", `{"dtype": "uint64", "value": 18446744073709551615}`).is(201)
	s.call("GET /v1/variables/v", "").has("value", "18446744073709551615", "_version", "0")
	s.call("GET /v1/variables/v?after=0", "").refused(429, "not_ready")
	s.call("POST /v1/variables/v/assign?if_version=0", `{"value": 2}`).has("new", "2", "_version", "1")
	s.call("POST /v1/variables/v/assign?if_version=0", `{"value": 3}`).refused(409, "aborted")

	s.call("PUT /v1/graphs/g", `{"inputs": {"x": {"dtype": "uint64"}},
		"nodes": [{"id": "v", "op": "read", "variable": "v"}, {"id": "y", "op": "mul", "in": ["x", "v"]}],
		"outputs": {"x": "x", "y": "y"}}`).is(201)
	s.call("GET /v1/graphs/g", "").has("name", `"g"`)
	s.call("POST /v1/graphs/g/run", `{"x": 21}`).has("x", "21", "y", "42")
	s.call("DELETE /v1/variables/v", "").refused(409, "conflict", `"g"`)
}

func TestUnknownRoutesAndMethodsGetProblems(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("GET /v2/tables", "").refused(404, "not_found", "/v2/tables")
	s.call("POST /v1/tables/t/add", "").refused(404, "not_found", "append")
	s.call("POST /v1/tables/u/append", "").refused(404, "not_found", `"u"`)
	s.call("BREW /nowhere", "").refused(404, "not_found")
	s.call("GET /v1/tables/t/sample", "").refused(405, "invalid", "POST").hasHeader("Allow", "POST")
	s.call("POST /v1/tables/t/", "").refused(405, "invalid").hasHeader("Allow", "GET, PUT, PATCH, DELETE")
	if long := s.call("GET /"+strings.Repeat("x", 50_000), "").refused(404, "not_found"); len(long.body) > 5000 {
		t.Errorf("the problem has %d bytes, want it clipped", len(long.body))
	}
}

func TestOnlyHealthAnswersBeforeStartAndAfterAStop(t *testing.T) {
	s := newService(t, api.Config{})
	wantUnavailable := func(reason string) {
		s.call("GET /healthz", "").is(200)
		for _, line := range []string{"GET /readyz", "GET /v1/tables", "PUT /v1/tables/t", "POST /v1/tables/t/append", "POST /v1/snapshot"} {
			s.call(line, floats).refused(503, "unavailable", reason).hasHeader("Retry-After", "1")
		}
	}
	wantUnavailable("restoring")
	s.handler.Start(nil, nil)
	s.call("HEAD /readyz", "").is(200)
	s.engine.Stop(errors.New("the disk is gone"))
	wantUnavailable("the disk is gone")
}

type sourceMap map[string]any

func (sourceMap) Names() []string { return []string{"actors"} }

func (m sourceMap) Status(name string) (any, bool) { return m[name], m[name] != nil }

func (sourceMap) Rewind(context.Context, string, schema.SourceRewind) error { return nil }

type snapshotFunc func() (any, error)

func (f snapshotFunc) Snapshot(context.Context) (any, error) { return f() }

func TestSourcesAndSnapshotsReportWhatTheyAreGiven(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("GET /v1/sources", "").has("sources", "[]")
	s.call("GET /v1/sources/actors", "").refused(404, "not_found", "actors")
	s.call("POST /v1/snapshot", "").refused(409, "conflict", "--data-dir")

	s.handler.Start(sourceMap{"actors": map[string]int{"rows": 3}}, snapshotFunc(func() (any, error) { return map[string]int{"bytes": 9}, nil }))
	s.call("GET /v1/sources", "").has("sources", `[{"rows":3}]`)
	s.call("GET /v1/sources/actors", "").has("rows", "3")
	s.call("GET /v1/sources/critics", "").refused(404, "not_found", "critics")
	s.call("POST /v1/snapshot", "").has("bytes", "9")

	s.handler.Start(nil, snapshotFunc(func() (any, error) { return nil, fault.OutOfSpace.Errorf("the disk is full") }))
	s.call("POST /v1/snapshot", "").refused(507, "out_of_space", "the disk is full")
}

func TestAPanicIsLoggedAndAnswered(t *testing.T) {
	var log bytes.Buffer
	s := serve(t, api.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, floats)
	s.handler.Start(nil, snapshotFunc(func() (any, error) { panic("a broken invariant") }))
	s.call("POST /v1/snapshot", "").refused(500, "internal")
	if !strings.Contains(log.String(), "a broken invariant") {
		t.Errorf("the log is %q, want the panic", log.String())
	}
	s.call("GET /v1/tables/t", "").is(200)
}
