package main

import (
	"fmt"
	"net/http/httptest"
	"os"
	"strings"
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

func TestAFileWithConsumersAndGroupsAgreesWithWhatItStored(t *testing.T) {
	const file = `
tables:
  t:
    capacity: 64
    ragged: {tokens: {capacity: 1e3}}
    fields:
      ids: {dtype: int32, ragged: tokens}
      answer: {dtype: string, default: ""}
      reward: {dtype: float32, late: true}
    groups: {size: 2, timeout: 1h30m}
    consumers:
      score: {needs: [], lease: 60s}
      train: {by: group}
`
	folder := t.TempDir()
	flags := func(was, is string) []string {
		return []string{"--data-dir", folder, "--config", texttest.WriteFile(t, "c.yaml", strings.Replace(file, was, is, 1))}
	}
	for round, lease := range []string{"60s", "1m"} {
		p := start(t, flags("60s", lease)...)
		p.want(200, "POST /v1/tables/t/append?version=1", `{"ids": [[1, 2], []]}`)
		p.want(200, "GET /v1/tables/t", "", `"needs":[]`, `"needs":["reward"]`, `"lease":"60s"`, `"timeout":"90m"`, fmt.Sprintf(`"available":%d`, 2*round+2))
		if err := p.cmd.Process.Signal(os.Interrupt); err != nil {
			t.Fatal(err)
		}
		p.wantExit(true)
	}
	launch(t, flags("needs: [], ", "")...).wantExit(false, "another definition", "needs")
	launch(t, flags("60s", "60")...).wantExit(false, "line 12", "consumers.score.lease", `"60s"`)
	launch(t, flags("needs: []", "needs: [ids]")...).wantExit(false, "line 12", "not late")
	launch(t, flags(`default: ""`, "late: true")...).wantExit(false, "line 8", "cannot be late")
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
