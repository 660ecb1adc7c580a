package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/internal/testing/texttest"
)

func TestATimeHasAZoneOrLiesAgo(t *testing.T) {
	now := time.Date(2026, 1, 31, 12, 0, 0, 0, time.UTC)
	for _, text := range []string{"2h", "1h60m", "2026-01-31T10:00:00Z", "2026-01-31T11:00:00+01:00"} {
		if got, err := parseTime(text, now); err != nil || now.Sub(got) != 2*time.Hour {
			t.Errorf("%s: got %v, %v; want two hours before %v", text, got, err, now)
		}
	}
}

func TestBadRewindFlagsAreRefusedByName(t *testing.T) {
	for flags, words := range map[string][]string{
		"":                           {"--offset", "--time"},
		"--offset=0 --time=2h":       {"--offset", "--time", "together"},
		"--offset=-1":                {"--offset", "latest"},
		"--offset=":                  {"--offset"},
		"--time=2026-01-31T10:00:00": {"--time", "zone"},
		"--time=2026-01-31":          {"--time", "zone"},
		"--time=0":                   {"--time", "ago"},
		"--time=-2h":                 {"--time", "ago"},
		"--time=2d":                  {"--time", "48h"},
		"--offset=0 --partition=x":   {"--partition"},
		"--offset=0 --partition=":    {"--partition"}, // an unset shell variable must not mean all
	} {
		_, err := newParser(&commands{}).Parse(strings.Fields("rewind actors " + flags))
		texttest.WantWords(t, err, words...)
	}
}

// command runs replayring against a server, and returns its output with single spaces.
func (c client) command(succeeds bool, line string) string {
	c.t.Helper()
	self, err := os.Executable()
	if err != nil {
		c.t.Fatal(err)
	}
	cmd := exec.CommandContext(c.t.Context(), self, append(strings.Fields(line), "--url", c.url)...)
	cmd.Env = append(os.Environ(), asServer+"=1", "GORACE=atexit_sleep_ms=0")
	out, err := cmd.CombinedOutput()
	if (err == nil) != succeeds {
		c.t.Fatalf("%s: got %v: %s", line, err, out)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

// serveTopic returns a server whose source "actors" feeds the table t from a topic with the values 0 to 7 of x.
// Partition 0 has the even ones, and each is a day newer than the one before. The last is a day old.
func serveTopic(t *testing.T, format string) *process {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(2, "rows"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Close)
	producer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.DisableClientMetrics())
	if err != nil {
		t.Fatal(err)
	}
	defer producer.Close()
	for x := range 8 {
		record := &kgo.Record{Topic: "rows", Partition: int32(x % 2), Value: fmt.Appendf(nil, `{"x": %d}`, x), Timestamp: time.Now().Add(time.Duration(x-8) * 24 * time.Hour)}
		if err := producer.ProduceSync(t.Context(), record).FirstErr(); err != nil {
			t.Fatal(err)
		}
	}
	return start(t, "--config", texttest.WriteFile(t, "c.yaml", `
tables: {t: {capacity: 100, fields: {x: {dtype: int64}}}}
sources: {actors: {brokers: ["`+cluster.ListenAddrs()[0]+`"], topic: rows, table: t, format: `+format+`}}`))
}

func TestASourceThatRejectsAllThatItReadsSaysSo(t *testing.T) {
	server := serveTopic(t, "safetensors")
	waitFor(t, "the state", func() bool {
		return strings.Contains(server.want(200, "GET /metrics", ""), `replayring_source_state{source="actors",state="rejecting"} 1`)
	})
	texttest.WantWords(t, server.command(true, "describe actors --kind source"), "state rejecting", "format")
}

func TestRewindHasASourceReadAgain(t *testing.T) {
	server := serveTopic(t, "json")
	takes := func(values ...int64) {
		t.Helper()
		var got struct{ X []int64 }
		waitFor(t, "the rows", func() bool {
			return json.Unmarshal([]byte(server.want(200, "POST /v1/tables/t/scan", "")), &got) == nil && len(got.X) >= len(values)
		})
		if slices.Sort(got.X); !slices.Equal(got.X, values) {
			t.Fatalf("the table holds %v, want %v", got.X, values)
		}
		server.want(200, "POST /v1/tables/t/clear", "")
	}
	takes(0, 1, 2, 3, 4, 5, 6, 7)

	texttest.WantWords(t, server.command(false, "rewind actors --offset 5 --json"), `"code":"invalid"`)
	texttest.WantWords(t, server.command(false, "rewind actors --offset 0 --partition 0 --partition 2 --json"), `"code":"invalid"`)
	texttest.WantWords(t, server.command(false, "rewind critics --offset 0"), `no source "critics"`)
	if got, want := server.command(true, "rewind actors --offset latest --partition 1"), "PARTITION OFFSET LAG 1 4 0"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	texttest.WantWords(t, server.command(true, "describe actors --kind source"), "partition 0 ", "offset 4, lag 0")

	server.command(true, "rewind actors --offset 2 --partition 1")
	takes(5, 7)
	server.command(true, "rewind actors --time 84h")
	takes(5, 6, 7)
	texttest.WantWords(t, server.command(true, "rewind actors --offset earliest --json"), `"name":"actors"`)
	takes(0, 1, 2, 3, 4, 5, 6, 7)
}
