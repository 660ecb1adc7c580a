package api_test

import (
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	binary = "application/x-safetensors"
	floats = `{"capacity": 8, "fields": {"x": {"dtype": "float32"}}}`
	queue  = `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`
)

// service is a handler on the real engine, behind a real socket.
type service struct {
	t       *testing.T
	url     string
	client  *http.Client
	engine  *graph.Engine
	handler *api.Handler
}

// newService returns a service that has not been started.
func newService(t *testing.T, config api.Config) *service {
	dev, memory := devicetest.Device(t), host.New(1<<30)
	config.Engine = graph.New(graph.Config{
		Host:   memory,
		Device: func(string) (device.Device, error) { return dev, nil },
		Limits: graph.Limits{ReplyBytes: config.MaxBody},
	})
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	handler := api.New(config)
	server := httptest.NewUnstartedServer(nil)
	server.Config = handler.Server()
	server.Start()
	t.Cleanup(func() {
		config.Engine.Drain()
		server.Close()
		graphtest.Close(t, config.Engine)
		memory.Close()
	})
	return &service{t, server.URL, server.Client(), config.Engine, handler}
}

// serve returns a started service with the table t.
func serve(t *testing.T, config api.Config, table string) *service {
	s := newService(t, config)
	s.handler.Start(nil, nil)
	if _, err := s.engine.Define(graph.Table, "t", []byte(table)); err != nil {
		t.Fatal(err)
	}
	return s
}

type reply struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// call sends a line such as "POST /v1/snapshot". The headers are pairs of name and value.
func (s *service) call(line, body string, headers ...string) reply {
	s.t.Helper()
	return s.send(line, strings.NewReader(body), headers...)
}

func (s *service) send(line string, body io.Reader, headers ...string) reply {
	s.t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(s.t.Context(), method, s.url+path, body)
	if err != nil {
		s.t.Fatal(err)
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := s.client.Do(request)
	if err != nil {
		s.t.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		s.t.Fatal(err)
	}
	return reply{s.t, response.StatusCode, response.Header, string(text)}
}

func (r reply) is(status int) reply {
	r.t.Helper()
	if r.status != status {
		r.t.Fatalf("got the status %d, want %d: %.500s", r.status, status, r.body)
	}
	return r
}

// value returns the compact JSON of one member of the reply, or "".
func (r reply) value(name string) string {
	r.t.Helper()
	var members map[string]json.RawMessage
	if err := json.Unmarshal([]byte(r.body), &members); err != nil {
		r.t.Fatalf("%v in %.500q", err, r.body)
	}
	return string(members[name])
}

// has checks for success, and for pairs of a member's name and its JSON.
func (r reply) has(pairs ...string) reply {
	r.t.Helper()
	r.is(http.StatusOK)
	for i := 0; i < len(pairs); i += 2 {
		if got := r.value(pairs[i]); got != pairs[i+1] {
			r.t.Errorf("%s is %.500s, want %.500s", pairs[i], got, pairs[i+1])
		}
	}
	return r
}

func (r reply) refused(status int, code string, words ...string) reply {
	r.t.Helper()
	var problem struct {
		Status       int
		Code, Detail string
	}
	err := json.Unmarshal([]byte(r.is(status).body), &problem)
	if err != nil || problem.Status != status || problem.Code != code || r.header.Get("Content-Type") != "application/problem+json" {
		r.t.Fatalf("got %s %.500s, want a problem with the code %s", r.header.Get("Content-Type"), r.body, code)
	}
	for _, word := range words {
		if !strings.Contains(problem.Detail, word) {
			r.t.Errorf("the detail %q does not say %q", problem.Detail, word)
		}
	}
	return r
}

func (r reply) hasHeader(name, want string) reply {
	r.t.Helper()
	if got := r.header.Get(name); got != want {
		r.t.Errorf("the header %s is %q, want %q", name, got, want)
	}
	return r
}
