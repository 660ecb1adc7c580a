//go:build unix

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/replayring/replayring/internal/testing/texttest"
)

const ring = "tables:\n  t:\n    capacity: 100_000\n    fields: {x: {dtype: int64}}\n"

func TestASignalAnswersWaitersAndExitsCleanly(t *testing.T) {
	for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
		p := start(t, "--config", texttest.WriteFile(t, "c.yaml", ring), "--max-waiters=1")
		// One of two samples is refused a place, which shows that the other is waiting.
		replies := make(chan string, 2)
		for range 2 {
			go func() {
				_, reply, err := p.try("POST /v1/tables/t/sample?n=1&timeout=5m", "")
				replies <- fmt.Sprint(reply, err)
			}()
		}
		<-replies
		if err := p.cmd.Process.Signal(signal); err != nil {
			t.Fatal(err)
		}
		texttest.WantWords(t, <-replies, `"unavailable"`)
		p.wantExit(true, "nothing is kept", "shutting down")
	}
}

func TestKillsLoseNoAcknowledgedRowAndRetriesRepeatNone(t *testing.T) {
	flags := []string{"--data-dir", t.TempDir(), "--config", texttest.WriteFile(t, "c.yaml", ring)}
	const writers = 3
	var next [writers]int
	appendNext := func(p *process, w int) bool {
		line := fmt.Sprintf("POST /v1/tables/t/append?writer=w%d&seq=%d", w, next[w])
		status, reply, err := p.try(line, fmt.Sprintf(`{"x": %d}`, next[w]*writers+w))
		if err == nil && status != http.StatusOK {
			t.Errorf("%s: %s", line, reply)
		}
		if err != nil || status != http.StatusOK {
			return false
		}
		next[w]++
		return true
	}
	for round, fsync := range []string{"interval", "always", "interval"} {
		p := start(t, append(flags, "--fsync", fsync)...)
		var acknowledged atomic.Int64
		var running sync.WaitGroup
		for w := range writers {
			running.Go(func() {
				for appendNext(p, w) {
					acknowledged.Add(1)
				}
			})
		}
		if round == 1 {
			p.want(200, "POST /v1/snapshot", "")
		}
		enough := acknowledged.Load() + 50
		waitFor(t, "appends", func() bool { return acknowledged.Load() >= enough || t.Failed() })
		p.kill()
		running.Wait()
	}

	p := start(t, flags...)
	var want []int
	for w := range writers {
		appendNext(p, w) // the request that the kill cut off
		for seq := range next[w] {
			want = append(want, seq*writers+w)
		}
	}
	var got struct{ X []int }
	if err := json.Unmarshal([]byte(p.want(200, "POST /v1/tables/t/scan?n=100000", "")), &got); err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(slices.Sorted(slices.Values(got.X)), slices.Sorted(slices.Values(want))) {
		t.Errorf("got %d rows, want each of the %d acknowledged ones once", len(got.X), len(want))
	}
}

func TestTheConfigurationMeetsTheDataDirectory(t *testing.T) {
	dir := t.TempDir()
	with := func(text string) []string {
		return []string{"--data-dir", dir, "--config", texttest.WriteFile(t, "c.yaml", text)}
	}
	p := start(t, with(ring+"    min_size: 5\n")...)
	p.want(200, "POST /v1/tables/t/append", `{"x": 7}`)
	p.want(429, "POST /v1/tables/t/sample?n=1", "")
	launch(t, with(ring)...).wantExit(false, dir)
	p.kill()

	launch(t, with("tables:\n  new: {capacity: 1, fields: {x: {dtype: bool}}}\n  t: {capacity: 9, fields: {x: {dtype: int64}}}\n")...).
		wantExit(false, "c.yaml: line 3", "capacity", "--data-dir")

	p = start(t, with(ring)...)
	p.want(404, "GET /v1/tables/new", "")
	p.want(200, "POST /v1/tables/t/sample?n=1", "", `"x":[7]`)
}

func TestAUnixSocketIsReplacedOnlyWhenItsServerIsGone(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	const address = "--listen=unix:s.sock"
	p := start(t, address)
	launch(t, address).wantExit(false, "s.sock", "in use")
	p.kill()

	p = start(t, address)
	dial := func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", "s.sock") }
	client{t, "http://local", &http.Client{Transport: &http.Transport{DialContext: dial}}}.want(200, "GET /readyz", "")
	if err := p.cmd.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	p.wantExit(true)
	if left, _ := filepath.Glob("*"); len(left) > 0 {
		t.Errorf("a clean exit left %v", left)
	}

	if err := os.WriteFile("s.sock", []byte("notes"), 0o600); err != nil {
		t.Fatal(err)
	}
	launch(t, address).wantExit(false, "s.sock")
	if text, err := os.ReadFile("s.sock"); string(text) != "notes" {
		t.Errorf("the file at the socket's path is now %q, %v", text, err)
	}
}
