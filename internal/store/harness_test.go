package store

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// quiet is a tuning under which nothing happens unless the test asks for it.
var quiet = tuning{maxLag: time.Hour, syncBytes: 1 << 40, segmentBytes: 1 << 40, slack: 1 << 40}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig starts servers on one device.
type rig struct {
	t       testing.TB
	device  device.Device
	options Options
	tuning  tuning
}

func newRig(t *testing.T) *rig { return &rig{t: t, device: devicetest.Device(t), tuning: quiet} }

// server is an engine with its store.
type server struct {
	*graph.Engine
	store *Store
	log   *logText
}

type logText struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logText) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *logText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (r *rig) engine() *graph.Engine {
	return graph.New(graph.Config{
		Host:   host.New(1 << 40),
		Device: func(string) (device.Device, error) { return r.device, nil },
	})
}

func (r *rig) tryStart(ctx context.Context, dir directory) (*server, error) {
	s := &server{Engine: r.engine(), log: new(logText)}
	options := r.options
	options.Logger = slog.New(slog.NewTextHandler(s.log, nil))
	var err error
	if s.store, err = open(ctx, s.Engine, dir, options, r.tuning); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (r *rig) start(dir directory) *server {
	r.t.Helper()
	s, err := r.tryStart(r.t.Context(), dir)
	check(r.t, err)
	return s
}

// restored returns the state that dir comes back with.
func (r *rig) restored(dir directory) string {
	r.t.Helper()
	s := r.start(dir)
	state := s.state()
	check(r.t, s.stop())
	return state
}

func (s *server) stop() error {
	defer s.Close()
	if err := s.Check(); err != nil {
		panic(err) // some tests expect an error from stopping
	}
	return s.store.Close()
}

func (s *server) mustStop(t testing.TB) {
	t.Helper()
	if err := s.stop(); err != nil {
		t.Error(err)
	}
}

func (s *server) snapshot() error {
	_, err := s.store.Snapshot(context.Background())
	return err
}

// call runs a route, such as "table/replay/sample?n=2", and returns the reply as JSON.
func call(e *graph.Engine, route, body string) (string, error) {
	path, query, _ := strings.Cut(route, "?")
	words := strings.Split(path, "/")
	program, err := e.Program(graph.Kind(words[0]), words[1], words[2])
	if err != nil {
		return "", err
	}
	request := graph.Request{Params: map[string]string{}}
	if request.Inputs, err = inputs(program, body); err != nil {
		return "", err
	}
	for key, values := range must(url.ParseQuery(query)) {
		switch key {
		case "writer":
			request.Writer = values[0]
		case "seq":
			request.Seq = must(strconv.ParseInt(values[0], 10, 64))
		default:
			request.Params[key] = values[0]
		}
	}
	result, err := program.Run(context.Background(), request)
	if err != nil {
		return "", err
	}
	defer result.Release()
	var reply strings.Builder
	err = result.WriteJSON(&reply)
	return strings.TrimSpace(reply.String()), err
}

func inputs(program *graph.Program, body string) ([]tensor.Tensor, error) {
	return program.Decoder().JSON([]byte(body))
}

// probes are the samples that show how a table's rows are linked. A queue's or a limiter's would change it.
var probes = map[string][]string{
	"episodes": {"n_step=3&gamma=0.5", "future=obs"},
	"queue":    {},
	"limited":  {},
}

// state is all that a client can see of an engine, but for the count of plain samples and what depends on the device.
func (s *server) state() string {
	var state strings.Builder
	show := func(route string) {
		reply, err := call(s.Engine, route, "")
		fmt.Fprintln(&state, route, reply, err)
	}
	for _, kind := range []graph.Kind{graph.Table, graph.Variable, graph.Graph} {
		for _, name := range s.Names(kind) {
			var description map[string]any
			if err := json.Unmarshal(must(s.Describe(kind, name)).JSON, &description); err != nil {
				panic(err)
			}
			maps.DeleteFunc(description, func(key string, _ any) bool {
				return key == "device" || key == "bytes" || key == "sampled" && name != "queue" && name != "limited"
			})
			fmt.Fprintf(&state, "%s %s\n", kind, must(json.Marshal(description)))
		}
	}
	for _, name := range s.Names(graph.Table) {
		show("table/" + name + "/scan")
		queries, special := probes[name]
		if !special {
			queries = []string{"beta=1"}
		}
		for _, query := range queries {
			show("table/" + name + "/sample?n=24&seed=3&" + query)
		}
	}
	for _, name := range s.Names(graph.Variable) {
		show("variable/" + name + "/get")
	}
	marks := s.Marks("")
	for _, key := range slices.Sorted(maps.Keys(marks)) {
		fmt.Fprintf(&state, "mark %s %x\n", key, marks[key])
	}
	return state.String()
}

// difference returns the first lines at which two states differ, or "".
func difference(got, want string) string {
	gotLines, wantLines := strings.Split(got+"\n", "\n"), strings.Split(want+"\n", "\n")
	for i := range min(len(gotLines), len(wantLines)) {
		if gotLines[i] != wantLines[i] {
			return fmt.Sprintf("\n got %s\nwant %s", gotLines[i], wantLines[i])
		}
	}
	return ""
}

func sameState(t testing.TB, got, want string) {
	t.Helper()
	if got != want {
		t.Fatalf("the states differ:%s", difference(got, want))
	}
}

var epochs = regexp.MustCompile(`"(epoch|timeline)":"[\w.]+"`)

func withoutEpochs(state string) string { return epochs.ReplaceAllString(state, "") }

// model gives the state, without epochs, after each number of the workload's steps on an engine with no store.
var model = sync.OnceValue(func() []string {
	s := &server{Engine: graph.New(graph.Config{Host: host.New(1 << 40)})}
	defer s.Close()
	states := []string{""}
	for _, step := range workload {
		states = append(states, withoutEpochs(must(s, step(s.Engine)).state()))
	}
	return states
})

func (s *server) run(t testing.TB, steps ...step) {
	t.Helper()
	for i, step := range steps {
		if err := step(s.Engine); err != nil {
			t.Fatalf("step %d of %d: %v", i, len(steps), err)
		}
	}
}
