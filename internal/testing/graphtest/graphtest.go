// Package graphtest drives an engine from tests, with requests and replies written as text.
package graphtest

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"net/url"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Rig is an engine whose methods fail the test where they should not fail.
type Rig struct {
	*graph.Engine
	t testing.TB
}

// New returns a rig on the device that the service's tests run on.
func New(t testing.TB) *Rig { return On(t, devicetest.Device(t), graph.Limits{}) }

// On returns a rig on a device. It is closed on cleanup.
func On(t testing.TB, dev device.Device, limits graph.Limits) *Rig {
	return Logging(t, dev, limits, slog.DiscardHandler)
}

// Logging is On for a test that reads the engine's log.
func Logging(t testing.TB, dev device.Device, limits graph.Limits, log slog.Handler) *Rig {
	config := Config(t, dev)
	config.Limits, config.Logger = limits, slog.New(log)
	return Of(t, config)
}

// WithClock returns a rig on a device, for which time passes only when the test says so.
func WithClock(t testing.TB, dev device.Device) (*Rig, *Clock) {
	config, clock := Config(t, dev), new(Clock)
	config.Clock = clock
	return Of(t, config), clock
}

// Config returns the configuration of a silent engine that has a device, the host and a disk.
func Config(t testing.TB, dev device.Device) graph.Config {
	cpu := dev
	if dev.Name() != "cpu" {
		cpu = host.New(0)
	}
	disk := host.NewDisk(host.New(0), host.DiskOptions{Dir: func() (string, error) { return os.TempDir(), nil }})
	t.Cleanup(func() { // after the engine's
		if err := disk.Close(); err != nil {
			t.Error(err)
		}
	})
	return graph.Config{Host: cpu, Logger: slog.New(slog.DiscardHandler), Device: func(name string) (device.Device, error) {
		switch name {
		case "cpu":
			return cpu, nil
		case device.Disk:
			return disk, nil
		}
		return dev, nil
	}}
}

// Of returns a rig with a configuration of the test's own.
func Of(t testing.TB, config graph.Config) *Rig {
	e := graph.New(config)
	t.Cleanup(func() { Close(t, e) })
	return &Rig{e, t}
}

// Around returns a rig for an engine that stays the caller's to close.
func Around(t testing.TB, e *graph.Engine) *Rig { return &Rig{e, t} }

// Close fails the test if any table or variable has broken an invariant, and closes the engine.
func Close(t testing.TB, e *graph.Engine) {
	if err := e.Check(); err != nil {
		t.Errorf("after the test: %v", err)
	}
	e.Close()
}

// Check fails the test on an error.
func (r *Rig) Check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatalf("%v", err)
	}
}

// Make defines the thing at a path such as "table/replay".
func (r *Rig) Make(path, definition string) {
	r.t.Helper()
	r.Check(r.TryMake(path, definition))
}

// TryMake is Make that may fail.
func (r *Rig) TryMake(path, definition string) error {
	kind, name, _ := strings.Cut(path, "/")
	_, err := r.Define(graph.Kind(kind), name, []byte(definition))
	return err
}

// Info returns the description of the thing at a path.
func (r *Rig) Info(path string) Reply {
	r.t.Helper()
	kind, name, _ := strings.Cut(path, "/")
	description, err := r.Describe(graph.Kind(kind), name)
	r.Check(err)
	var reply Reply
	r.Check(json.Unmarshal(description.JSON, &reply))
	return reply
}

// Timeline returns the EPOCH.TIMELINE of the table or variable at a path.
func (r *Rig) Timeline(path string) string {
	r.t.Helper()
	return strings.Trim(string(r.Info(path)["timeline"]), `"`)
}

// Prepare returns the program and the request for a path such as "table/replay/sample?n=4", with a JSON body.
func (r *Rig) Prepare(path, body string) (*graph.Program, graph.Request, error) {
	route, query, _ := strings.Cut(path, "?")
	parts := strings.Split(route, "/")
	request := graph.Request{Params: map[string]string{}}
	p, err := r.Program(graph.Kind(parts[0]), parts[1], parts[2])
	if err != nil {
		return nil, request, err
	}
	values, _ := url.ParseQuery(query)
	for name := range values {
		switch text := values.Get(name); name {
		case "timeout":
			request.Timeout, _ = time.ParseDuration(text)
		case "fields":
			request.Fields = append([]string{}, strings.FieldsFunc(text, func(c rune) bool { return c == ',' })...)
		case "epoch":
			request.Epoch = text
		case "writer":
			request.Writer = text
		case "seq":
			request.Seq, _ = strconv.ParseInt(text, 10, 64)
		case "after":
			if writer, seq, isRequest := strings.Cut(text, ":"); isRequest {
				request.After.Writer = writer
				request.After.Seq, _ = strconv.ParseInt(seq, 10, 64)
			} else {
				request.Params[name] = text
			}
		default:
			request.Params[name] = text
		}
	}
	request.Inputs, err = p.Decoder().JSON([]byte(body))
	return p, request, err
}

// Try runs a request that may fail. It is safe for concurrent use.
func (r *Rig) Try(ctx context.Context, path, body string) (reply Reply, err error) {
	p, request, err := r.Prepare(path, body)
	if err != nil {
		return nil, err
	}
	result, err := p.Run(ctx, request)
	if err != nil {
		return nil, err
	}
	defer result.Release()
	var text bytes.Buffer
	if err := result.WriteJSON(&text); err != nil {
		return nil, err
	}
	err = json.Unmarshal(text.Bytes(), &reply)
	return reply, err
}

// Call returns a function that runs a path on some inputs, and shows the outputs to use, which may be nil.
func (r *Rig) Call(path string, use func([]tensor.Tensor), inputs ...tensor.Tensor) func() {
	r.t.Helper()
	p, request, err := r.Prepare(path, "")
	r.Check(err)
	request.Inputs = inputs
	return func() {
		result, err := p.Run(context.Background(), request)
		if err != nil {
			r.t.Fatalf("%s: %v", path, err)
		}
		if use != nil {
			use(result.Outputs)
		}
		result.Release()
	}
}

// Vector returns a tensor that shares the memory of values.
func Vector[T any](name string, dtype tensor.DType, values []T) tensor.Tensor {
	return tensor.Tensor{Name: name, DType: dtype, Shape: []int{len(values)}, Data: elem.Bytes(values)}
}

// Do runs a request that must succeed.
func (r *Rig) Do(path, body string) Reply {
	r.t.Helper()
	reply, err := r.Try(context.Background(), path, body)
	if err != nil {
		r.t.Fatalf("%s %.300s: %v", path, body, err)
	}
	return reply
}

// Feed commits what apply does as one record of a source, with no marks.
func (r *Rig) Feed(table string, apply func(graph.Feeding)) error {
	p, err := r.Program(graph.Table, table, "append")
	r.Check(err)
	_, _, err = p.Feed(context.Background(), 1, func(f graph.Feeding, _ int) error { apply(f); return nil }, func(graph.Feeding) []effect.Mark { return nil })
	return err
}

// Expect runs a request, and compares the members of its reply that want has.
func (r *Rig) Expect(path, body, want string) {
	r.t.Helper()
	r.Match(r.Do(path, body), want)
}

// Match compares the members of a reply that want has: their nesting exactly, their numbers to float32 precision.
func (r *Rig) Match(got Reply, want string) {
	r.t.Helper()
	var wanted Reply
	r.Check(json.Unmarshal([]byte(want), &wanted))
	for name, value := range wanted {
		if nesting(got[name]) != nesting(value) || !Near(got.Numbers(name), wanted.Numbers(name)) {
			r.t.Fatalf("%s is %s, want %s", name, got[name], value)
		}
	}
}

// Refuse runs a request that must fail with a code, and with a message that has some words.
func (r *Rig) Refuse(path, body string, code fault.Code, words ...string) {
	r.t.Helper()
	_, err := r.Try(context.Background(), path, body)
	r.Refused(err, code, words...)
}

// Refused checks an error's code, and that its message has some words.
func (r *Rig) Refused(err error, code fault.Code, words ...string) {
	r.t.Helper()
	if err == nil || fault.CodeOf(err) != code || !errors.Is(err, code) {
		r.t.Fatalf("got %v (%s), want %s with %q", err, fault.CodeOf(err), code, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			r.t.Fatalf("%q does not say %q", err, word)
		}
	}
}

// Reply holds each tensor of a reply as JSON.
type Reply map[string]jsontext.Value

// Numbers returns a tensor's elements in order, with 0 and 1 for flags.
func (r Reply) Numbers(name string) (numbers []float64) {
	for _, word := range strings.FieldsFunc(string(r[name]), func(c rune) bool { return strings.ContainsRune("[], \"\n\t", c) }) {
		x, _ := strconv.ParseFloat(word, 64)
		if word == "true" {
			x = 1
		}
		numbers = append(numbers, x)
	}
	return numbers
}

// Strings returns a string tensor's elements in order.
func (r Reply) Strings(name string) (texts []string) {
	for decoder := jsontext.NewDecoder(bytes.NewReader(r[name])); ; {
		token, err := decoder.ReadToken()
		if err != nil {
			return texts
		}
		if token.Kind() == '"' {
			texts = append(texts, token.String())
		}
	}
}

// Member returns an object within a description, or nil if there is none.
func (r Reply) Member(name string) (member Reply) {
	if json.Unmarshal(r[name], &member) != nil {
		return nil
	}
	return member
}

func nesting(value jsontext.Value) string {
	return strings.Map(func(c rune) rune {
		if c == '[' || c == ']' || c == ',' {
			return c
		}
		return -1
	}, string(value))
}

// Near reports whether two lists agree to float32 precision.
func Near(got, want []float64) bool {
	if len(got) != len(want) {
		return false
	}
	for i := range got {
		same := got[i] == want[i] || math.IsNaN(got[i]) && math.IsNaN(want[i])
		if !same && !(math.Abs(got[i]-want[i]) < 1e-6*math.Abs(want[i])) {
			return false
		}
	}
	return true
}
