package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/testing/texttest"
)

// The test binary is the server when this variable is set.
const asServer = "TEST_AS_REPLAYRING"

func TestMain(m *testing.M) {
	if os.Getenv(asServer) != "" {
		main()
		return
	}
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "REPLAYRING_") {
			os.Unsetenv(name)
		}
	}
	os.Setenv("REPLAYRING_DEVICE", build) // with GPU support, the tests' servers are on the GPU
	os.Exit(m.Run())
}

func unsetenv(t *testing.T, name string) {
	t.Setenv(name, "") // which restores it after the test
	os.Unsetenv(name)
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// output collects a log while it is being written.
type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// urls returns those of the start-up lines of a JSON log.
func (o *output) urls() (urls []string) {
	for line := range strings.Lines(o.String()) {
		var entry struct{ Msg, URL string }
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == "serving" {
			urls = append(urls, entry.URL)
		}
	}
	return urls
}

// client talks to one server.
type client struct {
	t    *testing.T
	url  string
	http *http.Client
}

func (c client) try(line, body string) (status int, reply string, err error) {
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// want sends a line such as "GET /readyz", and checks the status and that the reply says each word.
func (c client) want(status int, line, body string, words ...string) string {
	c.t.Helper()
	got, reply, err := c.try(line, body)
	if err != nil || got != status {
		c.t.Fatalf("%s: got %d %s %v, want %d", line, got, reply, err, status)
	}
	texttest.WantWords(c.t, reply, words...)
	return reply
}

// process is a server in a process of its own.
type process struct {
	client
	cmd    *exec.Cmd
	log    output
	exited context.Context
}

func launch(t *testing.T, flags ...string) *process {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	p := &process{cmd: exec.Command(self, append([]string{"serve", "--log-format=json", "--listen=127.0.0.1:0"}, flags...)...)}
	p.cmd.Env = append(os.Environ(), asServer+"=1", "GORACE=atexit_sleep_ms=0")
	p.cmd.Stderr = &p.log
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	exited, signalExit := context.WithCancel(context.WithoutCancel(t.Context()))
	p.exited = exited
	go func() {
		_ = p.cmd.Wait() // wantExit reads the outcome
		signalExit()
	}()
	p.client = client{t: t, http: &http.Client{Transport: &http.Transport{}}}
	t.Cleanup(p.kill)
	return p
}

// start returns a server that is ready.
func start(t *testing.T, flags ...string) *process {
	t.Helper()
	p := launch(t, flags...)
	waitFor(t, "the server", func() bool { return p.exited.Err() != nil || strings.Contains(p.log.String(), `"msg":"ready"`) })
	if p.exited.Err() != nil {
		t.Fatalf("the server did not start: %s", &p.log)
	}
	p.url = p.log.urls()[0]
	return p
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have exited
	<-p.exited.Done()
}

func (p *process) wantExit(success bool, words ...string) {
	p.t.Helper()
	waitFor(p.t, "the server to exit", func() bool { return p.exited.Err() != nil })
	if p.cmd.ProcessState.Success() != success {
		p.t.Errorf("got %s, want success: %t\n%s", p.cmd.ProcessState, success, &p.log)
	}
	texttest.WantWords(p.t, p.log.String(), words...)
}
