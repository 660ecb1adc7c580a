//go:build unix

package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/load"
	"github.com/replayring/replayring/internal/testing/texttest"
)

func benchProcess(t *testing.T, url string, flags ...string) *exec.Cmd {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), self, append([]string{"bench", "--url", url, "--capacity=500"}, flags...)...)
	cmd.Env = append(os.Environ(), asServer+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func TestBenchReportsAndRemovesItsTableAfterCtrlC(t *testing.T) {
	server := start(t)
	var result, progress output
	cmd := benchProcess(t, server.url, "--duration=1h", "--json", "--sampler=prioritized", "--writer-rate=1000")
	cmd.Stdout, cmd.Stderr = &result, &progress
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	waitFor(t, "the table to fill", func() bool { return strings.Contains(progress.String(), "100%") })
	server.want(200, "GET /v1/tables", "", `"bench-`, "prioritized")
	if err := cmd.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	var report load.Report
	if err := cmd.Wait(); err != nil || json.Unmarshal([]byte(result.String()), &report) != nil || !report.Interrupted {
		t.Errorf("got %v, %s and %s, want the report of an interrupted run", err, &result, &progress)
	}
	server.want(200, "GET /v1/tables", "", `"tables":[]`)
}

func TestBenchSaysWhatItMeasuredOrWhyNot(t *testing.T) {
	server := start(t, "--token=secret")
	for flags, words := range map[string]string{
		"--token=secret --duration=50ms": "p99.9 µs",
		"--token=guess":                  "token",
		"--token=guess --json":           `"code":"unauthorized"`,
		"--writers=0 --trainers=0":       "want one above 0",
		"--writer-rate=NaN":              "--writer-rate is NaN",
		"--duration=0s":                  "--duration is 0s",
	} {
		text, err := benchProcess(t, server.url, strings.Fields(flags)...).CombinedOutput()
		if texttest.WantWords(t, string(text), words); (err == nil) != strings.Contains(flags, "secret") {
			t.Errorf("%s: ended with %v", flags, err)
		}
	}
}
