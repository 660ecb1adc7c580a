package api_test

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/store"
)

const tight = `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "prioritized", "alpha": 1, "epsilon": 0},
	"rate_limit": {"samples_per_insert": 2, "tolerance": 100}}`

const graded = `{"capacity": 8, "fields": {"s": {"dtype": "string"}}, "groups": {"size": 2, "max_open": 9},
	"consumers": {"score": {"lease": "1h"}, "train": {"by": "group"}}}`

func (s *service) succeed(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// completeService has a data directory, and a source that has rejected one record, filled the queue "fed"
// with eight, and waits with three more.
func completeService(t *testing.T, config api.Config) *service {
	s := newService(t, config)
	kept, err := store.Open(t.Context(), s.engine, store.Options{Dir: t.TempDir()})
	s.succeed(err)
	t.Cleanup(func() { s.succeed(kept.Close()) })
	_, err = s.engine.Define(graph.Table, "fed", []byte(queue))
	s.succeed(err)

	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "rows"))
	s.succeed(err)
	t.Cleanup(cluster.Close)
	producer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.DefaultProduceTopic("rows"), kgo.DisableClientMetrics())
	s.succeed(err)
	defer producer.Close()
	records := []*kgo.Record{kgo.StringRecord(`{"y": 1}`)}
	for range 11 {
		records = append(records, kgo.StringRecord(`{"x": 1}`))
	}
	s.succeed(producer.ProduceSync(t.Context(), records...).FirstErr())
	sources, err := ingest.New(s.engine, map[string]ingest.Source{"actors": {Brokers: cluster.ListenAddrs(), Topic: "rows", Table: "fed"}},
		ingest.Options{Logger: slog.New(slog.DiscardHandler)})
	s.succeed(err)
	t.Cleanup(func() { s.succeed(sources.Close()) })

	s.handler.Start(sources, kept)
	t.Cleanup(s.handler.Close)
	eventually(t, "the source waits", func() bool { return len(s.engine.Waiters()) == 1 })
	return s
}

// scrape gives each series' value, by its name and labels as they are written.
func (s *service) scrape() map[string]float64 {
	s.t.Helper()
	series := map[string]float64{}
	for line := range strings.Lines(s.call("GET /metrics", "").is(200).body) {
		if cut := strings.LastIndexByte(line, ' '); !strings.HasPrefix(line, "#") {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[cut:]), 64)
			s.succeed(err)
			series[strings.TrimPrefix(line[:cut], "replayring_")] = value
		}
	}
	return series
}

// reaches waits for series to have these values, since a request is counted after its reply.
func (s *service) reaches(want map[string]float64) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		got, wrong := s.scrape(), ""
		for name, value := range want {
			if have, found := got[name]; !found || have != value {
				wrong += fmt.Sprintf("\n%s is %v (present: %t), want %v", name, have, found, value)
			}
		}
		if wrong == "" {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatal(wrong)
		}
	}
}

func requests(method, route, code string) string {
	return fmt.Sprintf("request_duration_seconds_count{code=%q,method=%q,route=%q}", code, method, route)
}

func (r reply) number(name string) float64 {
	r.t.Helper()
	value, err := strconv.ParseFloat(r.is(200).value(name), 64)
	if err != nil {
		r.t.Fatal(err)
	}
	return value
}

func TestMetricsHaveTheServersOwnValues(t *testing.T) {
	s := completeService(t, api.Config{})
	s.call("PUT /v1/tables/t", tight).is(201)
	s.call("POST /v1/tables/t/append", `{"x": 1, "_priority": 0.5}`).is(200)
	s.call("POST /v1/tables/t/append", `{"x": [1, 1, 1, 1, 1, 1, 1, 1, 1], "_priority": [9, 2, 2, 2, 2, 2, 2, 2, 2]}`).is(200)
	s.call("POST /v1/tables/t/append", `{"y": 1}`).is(422)
	s.call("POST /v1/tables/t/sample?n=5", "").is(200)
	s.call("PUT /v1/tables/r", graded).is(201)
	s.call("POST /v1/tables/r/append?version=0", `{"s": ["a", "b"]}`).is(200)
	s.call("POST /v1/tables/r/append?version=1", `{"s": ["cd", "", "e", "f"]}`).is(200)
	s.call("POST /v1/tables/r/open?n=3&version=1", "").is(200)
	s.call("POST /v1/tables/r/expire?below=1", "").is(200)
	s.call("POST /v1/tables/r/consume?consumer=score&n=1", "").is(200)
	s.call("POST /v1/tables/r/consume?consumer=train&n=1", "").is(200)
	others := s.call("GET /v1/tables/fed", "").number("bytes") + s.call("GET /v1/tables/r", "").number("bytes")
	logged, bytes := s.scrape()["store_log_bytes"], s.call("GET /v1/tables/t", "").number("bytes")
	s.reaches(map[string]float64{
		"ready": 1, "waiters": 1, `definitions{kind="table"}`: 3, `definitions{kind="graph"}`: 0,
		"reserved_bytes": bytes + others, `table_bytes{table="t"}`: bytes,

		`table_rows{table="t"}`: 8, `table_ready_rows{table="t"}`: 8, `table_capacity_rows{table="t"}`: 8,
		`table_appended_rows_total{table="t"}`: 10, `table_sampled_rows_total{table="t"}`: 5,
		`table_priority_mass{table="t"}`: 16, `table_rate_limit_balance{table="t"}`: 9*2 - 5,
		`table_evicted_early_rows_total{table="t"}`: 0, `table_waiters{table="t"}`: 0, `table_waiters{table="fed"}`: 1,

		`axis_capacity_steps{axis="s",table="r"}`: 2048, `axis_steps{axis="s",table="r"}`: 4, `table_dropped_rows_total{reason="stale",table="r"}`: 2,
		`consumer_available{consumer="score",table="r"}`: 3, `consumer_leased{consumer="score",table="r"}`: 1,
		`consumer_finished_total{consumer="train",table="r"}`: 1, `consumer_expired_total{consumer="score",table="r"}`: 0,
		`groups_open{table="r"}`: 3, `groups_sealed{table="r"}`: 2, `groups_live{table="r"}`: 5, `groups_dropped_total{table="r"}`: 1,
		`groups_max_open{table="r"}`: 9, requests("POST", "/v1/tables/{name}/consume", "ok"): 2,

		`source_rows_total{source="actors"}`: 8, `source_lag_records{partition="0",source="actors"}`: 3,
		`source_records_total{outcome="accepted",source="actors"}`: 8, `source_records_total{outcome="rejected",source="actors"}`: 1,
		`source_state{source="actors",state="paused"}`: 1, `source_state{source="actors",state="running"}`: 0,

		requests("POST", "/v1/tables/{name}/append", "ok"): 4, requests("POST", "/v1/tables/{name}/append", "invalid"): 1,
	})

	snapshots := s.scrape()["store_snapshots_total"]
	size := s.call("POST /v1/snapshot", "").number("bytes")
	s.reaches(map[string]float64{"store_snapshot_bytes": size, "store_snapshots_total": snapshots + 1, "store_snapshot_failures_total": 0})
	now := s.scrape()
	if now["store_log_bytes"] >= logged {
		t.Errorf("the log has %v bytes after a snapshot, and had %v before", now["store_log_bytes"], logged)
	}
	for _, name := range []string{"go_goroutines", "process_open_fds", "process_resident_memory_bytes"} {
		if runtime.GOOS == "linux" && now[name] <= 0 {
			t.Errorf("%s is %v", name, now[name])
		}
	}

	text := s.call("GET /metrics", "").body
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("Prometheus's linter says %v %v", problems, err)
	}
	page, err := os.ReadFile("../docs/operate/monitoring.md")
	s.succeed(err)
	served, named := names(`# TYPE (replayring_\w+)`, text), names(`\b(replayring_\w+?)(?:_count|_bucket)?\b`, string(page))
	if !slices.Equal(served, named) {
		t.Errorf("the server has the metrics\n%s\nand the manual names\n%s", served, named)
	}
	rules, err := os.ReadFile("../deploy/prometheus/alerts.yaml")
	s.succeed(err)
	for _, name := range names(`\b(replayring_\w+?)(?:_count)?\b`, string(rules)) {
		if !slices.Contains(served, name) {
			t.Errorf("an alert uses %s, which the server does not have", name)
		}
	}
}

func TestEveryStateOfASourceHasASeries(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	states := contractOf(s).document.Components.Schemas["Source"].Value.Properties["state"].Value.Enum
	for _, state := range states {
		s.handler.Start(sourceMap{"actors": map[string]any{"name": "actors", "state": state}}, nil)
		want := map[string]float64{}
		for _, other := range states {
			want[fmt.Sprintf(`source_state{source="actors",state=%q}`, other)] = 0
		}
		want[fmt.Sprintf(`source_state{source="actors",state=%q}`, state)] = 1
		s.reaches(want)
	}
}

// names returns what a pattern's group matches in a text, sorted and each once.
func names(pattern, text string) (all []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		all = append(all, match[1])
	}
	slices.Sort(all)
	return slices.Compact(all)
}

func TestClientsCannotAddSeries(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	round := func(i int) []string {
		name := fmt.Sprint("made-up-", i)
		s.call("GET /"+name, "").is(404)
		s.call("GET /static/"+name, "").is(404)
		s.call(strings.ToUpper(name)+" /v1/tables", "").is(405)
		s.call("POST /v1/tables/"+name+"/append", "").is(404)
		s.call("POST /v1/tables/t/"+name, "").is(404)
		s.call("PUT /v1/tables/"+name, floats).is(201)
		s.call("POST /v1/tables/"+name+"/append?seq=0&writer="+name, `{"x": 1}`).is(200)
		s.scrape()
		s.call("DELETE /v1/tables/"+name, "").is(204)
		s.reaches(map[string]float64{requests("other", "other", "not_found"): float64(2 * i)})
		return slices.Sorted(maps.Keys(s.scrape()))
	}
	if first, second := round(1), round(2); !slices.Equal(first, second) || strings.Contains(strings.ToLower(fmt.Sprint(second)), "made-up") {
		t.Errorf("the series went from\n%s\nto\n%s", first, second)
	}
}

func TestMetricsAnswerWhileTheServerIsNotReady(t *testing.T) {
	s := newService(t, api.Config{})
	s.reaches(map[string]float64{"ready": 0})
	s.call("GET /", "").is(200)
	s.handler.Start(nil, nil)
	s.reaches(map[string]float64{"ready": 1})
	s.engine.Stop(errors.New("the GPU is gone"))
	s.reaches(map[string]float64{"ready": 0})
}

func TestMonitoringShowsATokenOnlyWhatItMayRead(t *testing.T) {
	var tokens access.Tokens
	for name, d := range map[string]access.Definition{
		"reader": {Role: "read"}, "actor": {Role: "append"},
		"inside": {Role: "train", Tables: []string{"fed"}}, "outside": {Role: "admin", Tables: []string{"other"}},
	} {
		d.Secret = "secret-of-" + name
		if err := tokens.Add(name, d); err != nil {
			t.Fatal(err)
		}
	}
	s := completeService(t, api.Config{Tokens: tokens})
	for token, want := range map[string][3]int{
		"nobody": {401, 401, 401}, "actor": {403, 403, 403}, "reader": {200, 200, 200}, "inside": {403, 200, 200}, "outside": {403, 403, 200},
	} {
		for i, path := range []string{"/metrics", "/v1/tables/fed/statistics", "/v1/waiters"} {
			if got := s.call("GET "+path, "", as(token)...).status; got != want[i] {
				t.Errorf("%s gets %d from %s, want %d", token, got, path, want[i])
			}
		}
	}
	s.call("GET /v1/waiters", "", as("outside")...).has("total", "0", "waiters", "[]")
	for _, token := range []string{"reader", "inside"} {
		var got struct{ Waiters []inspect.Waiter }
		s.call("GET /v1/waiters", "", as(token)...).has("total", "1").into(&got)
		w := got.Waiters[0]
		if fmt.Sprintln(w.Client, w.Verb, w.Kind, w.Name) != "source actors append table fed\n" || !strings.Contains(w.Reason, "room for 0 of 1") {
			t.Errorf("%s sees the waiter %+v", token, w)
		}
	}
}

func TestTheServerSaysWhenItStartedAndWhetherItIsDurable(t *testing.T) {
	before := float64(time.Now().Unix())
	serve(t, api.Config{}, floats).call("GET /v1/server", "").has("durable", "false")
	reply := completeService(t, api.Config{}).call("GET /v1/server", "")
	reply.has("durable", "true")
	if started, uptime := reply.number("started"), reply.number("uptime"); started < before || uptime < 0 || started+uptime > float64(time.Now().Unix()+1) {
		t.Errorf("it started at %v, %v seconds ago", started, uptime)
	}
}

func TestThePageServesOnlyItsOwnFiles(t *testing.T) {
	s := serve(t, api.Config{Token: "sesame"}, floats)
	if policy := s.call("GET /", "").is(200).header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none';") {
		t.Errorf("the policy is %q", policy)
	}
	s.call("GET /static/main.js", "").is(200).hasHeader("Content-Type", "text/javascript; charset=utf-8")
	for _, name := range []string{"absent.js", "..%2Fstatuspage.go", "%2E", "%00"} {
		s.call("GET /static/"+name, "").refused(404, "not_found")
	}
}
