package main

import (
	"net/http/httptest"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

func TestAConfiguredServerHasAllThatTheFileNames(t *testing.T) {
	r := serveWith(t, "--config", texttest.WriteFile(t, "c.yaml", `
graphs:
  g:
    nodes: [{id: v, op: read, variable: v}]
    outputs: {v: v, float: 0.0, integer: 0}
variables:
  v: {dtype: uint64, value: 18446744073709551615}
tables:
  t:
    capacity: 1e3
    fields: {x: {dtype: float32}}
    sampler: {kind: prioritized, epsilon: 1e-3}
`))
	r.want(200, "GET /v1/tables/t", "", `"capacity":1000,`, `"epsilon":0.001`)
	r.want(200, "POST /v1/graphs/g/run", "", `"v":18446744073709551615`, `"float":0.0`, `"integer":0`)
	r.want(200, "GET /v1/graphs/g", "", `"integer":{"dtype":"int64"`)
}

func TestADefinitionThatTheEngineRefusesStopsStartUp(t *testing.T) {
	unused := httptest.NewServer(nil)
	defer unused.Close()
	const table = "tables:\n  t:\n    capacity: 1\n    fields: {x: {dtype: bool}}\n"
	for _, c := range [][]string{
		{table + "    min_sise: 3\n", "line 5", "min_sise"},
		{table + "graphs:\n  g:\n    nodes: [{id: culprit, op: size, table: u}]\n", "line 7", "culprit"},
		{table + "sources:\n  s: {brokers: ['" + unused.Listener.Addr().String() + "'], topic: a, table: u}\n", "line 6", `"s"`, `"u"`},
	} {
		launch(t, "--config", texttest.WriteFile(t, "c.yaml", c[0])).wantExit(false, append(c[1:], "c.yaml")...)
	}
}
