package api_test

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// echoingSources shows the last rewind as the status of its source, unless it has an error to give.
type echoingSources struct {
	sourceMap
	err error
}

func (s echoingSources) Rewind(_ context.Context, name string, to schema.SourceRewind) error {
	if s.err == nil {
		s.sourceMap[name] = to
	}
	return s.err
}

func TestARewindReachesTheSourceAndGivesItsStatusAfterwards(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.handler.Start(echoingSources{sourceMap: sourceMap{"actors": 0}}, nil)
	for body, want := range map[string][3]string{
		`{"offset": 0}`: {"0", "null", "null"},
		`{"offset": 9007199254740993, "time": null}`:      {"9007199254740993", "null", "null"},
		`{"offset": "earliest", "partitions": [3, 0, 3]}`: {"-2", "null", "[0,3]"},
		`{"offset": "latest"}`:                            {"-1", "null", "null"},
		`{"time": "2026-01-31T10:00:00.5+01:00"}`:         {"null", `"2026-01-31T10:00:00.5+01:00"`, "null"},
	} {
		s.call("POST /v1/sources/actors/rewind", body).has("Offset", want[0], "Time", want[1], "Partitions", want[2])
	}
}

func TestABadRewindIsRefusedWithItsCause(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	const line = "POST /v1/sources/actors/rewind"
	s.call(line, `{"offset": 0}`).refused(404, "not_found", "actors")

	untouched := sourceMap{"actors": json.RawMessage(`{"rows":1}`)}
	s.handler.Start(echoingSources{sourceMap: untouched}, nil)
	for body, word := range map[string]string{
		``:                 "exactly one",
		`{"offset": null}`: "exactly one",
		`{"offset": 1, "time": "2026-01-31T09:00:00Z"}`: "exactly one",
		`{"offset": -1}`:                            "0 or more",
		`{"offset": 1.5}`:                           "integer",
		`{"offset": "oldest"}`:                      "earliest",
		`{"time": "2026-01-31T09:00:00"}`:           "zone",
		`{"time": "1969-12-31T23:59:59.999Z"}`:      "1970",
		`{"time": 1769850000}`:                      "want a string",
		`{"offset": 0, "partition": 1}`:             "partitions",
		`{"offset": 0, "partitions": []}`:           "empty",
		`{"offset": 0, "partitions": [null]}`:       "null",
		`{"offset": 0, "partitions": [-1]}`:         "-1",
		`{"offset": 0, "partitions": [4294967296]}`: "4294967296",
	} {
		s.call(line, body).refused(422, "invalid", word)
	}
	s.call(line, `offset=0`).refused(400, "malformed")
	s.call(line+"?partition=1", `{"offset": 0}`).refused(422, "invalid", "partition")
	s.call("GET /v1/sources/actors", "").has("rows", "1")

	s.handler.Start(echoingSources{untouched, fault.Unavailable.Errorf("no broker")}, nil)
	s.call(line, `{"offset": 0}`).refused(503, "unavailable", "no broker")
}
