package main

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/texttest"
)

// running is a server in the test's own process.
type running struct {
	client
	*server
	stop func() error // ends it if need be, and returns what run did
	done chan struct{}
}

func newTestServer(t *testing.T, log *slog.Logger, flags ...string) *server {
	t.Helper()
	c, err := parse(append([]string{"--listen=127.0.0.1:0"}, flags...)...)
	if err != nil {
		t.Fatal(err)
	}
	s, err := newServer(c, log)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func runInProcess(t *testing.T, s *server) *running {
	ctx, cancel := context.WithCancel(t.Context())
	r := &running{client: client{t, s.listeners[0].url, &http.Client{Transport: &http.Transport{}}}, server: s, done: make(chan struct{})}
	var err error
	go func() {
		defer close(r.done)
		err = s.run(ctx)
	}()
	r.stop = func() error {
		cancel()
		<-r.done
		return err
	}
	t.Cleanup(func() { _ = r.stop() })
	return r
}

func (c client) waitUntilReady() {
	waitFor(c.t, "readiness", func() bool {
		status, _, _ := c.try("GET /readyz", "")
		return status == http.StatusOK
	})
}

func serveWith(t *testing.T, flags ...string) *running {
	t.Helper()
	return runInProcess(t, newTestServer(t, slog.New(slog.DiscardHandler), flags...))
}

func TestStartUpRefusalsNameTheCause(t *testing.T) {
	taken := httptest.NewServer(nil)
	defer taken.Close()
	for _, c := range [][]string{
		{"--listen=0.0.0.0:0", "--token", "--insecure"},
		{"--listen=:0", "--token", "--insecure"},
		{"--listen=7420", "HOST:PORT"},
		{"--listen=http://127.0.0.1:7420", "HOST:PORT"},
		{"--listen=unix:", "unix:PATH"},
		{"--listen=" + taken.Listener.Addr().String(), taken.Listener.Addr().String()},
		{"--device=gpu", `"gpu"`, "cuda:N"},
		{"--device=cuda:999", "cuda:999"},
		{"--config=missing.yaml", "missing.yaml"},
		{"--tls-cert=missing.pem --tls-key=missing.key", "missing.pem"},
	} {
		flags, err := parse(strings.Fields(c[0])...)
		if err != nil {
			t.Fatal(err)
		}
		if _, err = newServer(flags, slog.New(slog.DiscardHandler)); err == nil {
			t.Fatalf("%s was accepted", c[0])
		}
		texttest.WantWords(t, err, c[1:]...)
	}
}

func TestLimitFlagsReachTheirParts(t *testing.T) {
	r := serveWith(t, "--memory-limit=1MiB", "--max-body=1KiB", "--max-rank=9", "--max-json-depth=10", "--max-tables=2")
	r.want(507, "PUT /v1/tables/big", `{"capacity": 1000000, "fields": {"x": {"dtype": "int64"}}}`)
	r.want(201, "PUT /v1/tables/t", `{"capacity": 1, "fields": {"x": {"dtype": "int8", "shape": [1,1,1,1,1,1,1,1,1]}}}`)
	r.want(200, "POST /v1/tables/t/append", `{"x": [[[[[[[[[1]]]]]]]]]}`)
	r.want(413, "POST /v1/tables/t/append", `{"x": [[[[[[[[[[1]]]]]]]]]]}`, "limit of 10")
	r.want(413, "POST /v1/tables/t/append", strings.Repeat(" ", 1025), "1024")
	r.want(413, "POST /v1/tables/t/sample?n=100", "", "1024")
}

func TestTLSAndTheTokenGuardTheListener(t *testing.T) {
	borrowed := httptest.NewTLSServer(nil) // for its certificate, and a client that trusts it
	defer borrowed.Close()
	certificate := borrowed.TLS.Certificates[0]
	key, err := x509.MarshalPKCS8PrivateKey(certificate.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	asPEM := func(kind string, der []byte) string {
		return texttest.WriteFile(t, "tls.pem", string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	r := serveWith(t, "--token=sesame", "--tls-cert", asPEM("CERTIFICATE", certificate.Certificate[0]), "--tls-key", asPEM("PRIVATE KEY", key))
	texttest.WantWords(t, r.url, "https://")
	r.client.http = borrowed.Client()
	r.want(200, "GET /readyz", "")
	r.want(401, "GET /v1/tables", "")
}

// pause holds the first goroutine that logs a message.
type pause struct {
	slog.Handler
	message         string
	reached, resume chan struct{}
}

func (pause) Enabled(context.Context, slog.Level) bool { return true }

func (p pause) Handle(_ context.Context, record slog.Record) error {
	if record.Message == p.message {
		close(p.reached)
		<-p.resume
	}
	return nil
}

func TestARestoringServerIsAliveButNotReady(t *testing.T) {
	dir := t.TempDir()
	first := serveWith(t, "--data-dir", dir)
	first.waitUntilReady()
	first.want(201, "PUT /v1/variables/v", `{"dtype": "int8", "value": 5}`)
	if err := first.stop(); err != nil {
		t.Fatal(err)
	}

	held := pause{slog.DiscardHandler, "restored", make(chan struct{}), make(chan struct{})}
	resume := sync.OnceFunc(func() { close(held.resume) })
	defer resume()
	r := runInProcess(t, newTestServer(t, slog.New(held), "--data-dir", dir))
	<-held.reached
	r.want(200, "GET /healthz", "")
	r.want(503, "GET /readyz", "", "restoring")
	r.want(503, "GET /v1/variables/v", "", "restoring")
	resume()
	r.waitUntilReady()
	r.want(200, "GET /v1/variables/v", "", `"value":5`)
}

func TestEditingADeviceInTheFileMovesRestoredData(t *testing.T) {
	dir := t.TempDir()
	for version, device := range []string{"cpu", "cuda:7", "cpu"} {
		config := texttest.WriteFile(t, "c.yaml", "variables:\n  v: {dtype: int8, device: '"+device+"'}\n")
		s := newTestServer(t, slog.New(slog.DiscardHandler), "--data-dir", dir, "--config", config)
		gpu := devicetest.NewFaulty(host.New(1 << 20))
		s.devices.gpus[7] = gpu
		r := runInProcess(t, s)
		r.waitUntilReady()
		r.want(200, "GET /v1/variables", "", fmt.Sprintf(`"device":%q`, map[string]string{"cpu": "cpu", "cuda:7": gpu.Name()}[device]))
		r.want(200, "POST /v1/variables/v/assign", fmt.Sprintf(`{"value": %d}`, version+1), fmt.Sprintf(`"old":%d`, version))
		if err := r.stop(); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAFailedSyncEndsTheServerWithItsError(t *testing.T) {
	r := serveWith(t)
	r.want(200, "GET /readyz", "")
	r.engine.Stop(errors.New("sync: input/output error"))
	<-r.done
	texttest.WantWords(t, r.stop(), "input/output error")
}

func TestADeviceFaultLeavesTheServerUpToSayWhy(t *testing.T) {
	var log output
	s := newTestServer(t, slog.New(slog.NewTextHandler(&log, nil)))
	gpu := devicetest.NewFaulty(host.New(1 << 20))
	s.devices.gpus[7] = gpu
	r := runInProcess(t, s)
	r.want(201, "PUT /v1/tables/t", `{"capacity": 1, "fields": {"x": {"dtype": "bool"}}, "device": "cuda:7"}`)
	r.want(200, "POST /v1/tables/t/append", `{"x": true}`)

	gpu.Break(errors.New("illegal address"))
	if status, reply, _ := r.try("POST /v1/tables/t/sample?n=1", ""); status < 500 {
		t.Errorf("got %d %s from a broken device", status, reply)
	}
	waitFor(t, "the log's line", func() bool { return strings.Contains(log.String(), "a device has failed") })
	r.want(503, "GET /readyz", "", "illegal address")
	r.want(200, "GET /healthz", "")
	texttest.WantWords(t, r.stop(), "illegal address")
}
