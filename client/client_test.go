package client_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/tensor"
)

const (
	ring  = `{"capacity": 1000, "fields": {"x": {"dtype": "int64"}}}`
	queue = `{"capacity": 1000, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`
)

var serverURL string // of the examples' server

func TestMain(m *testing.M) {
	server := httptest.NewServer(newHandler(""))
	defer server.Close()
	serverURL = server.URL
	m.Run()
}

func newHandler(token string) http.Handler {
	engine := graph.New(graph.Config{Host: host.New(64 << 20)})
	handler := api.New(api.Config{Engine: engine, Token: token, Logger: slog.New(slog.DiscardHandler)})
	handler.Start(nil, nil)
	return handler
}

func connect(t *testing.T, handler http.Handler) *client.Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return must(client.New(server.URL, client.Options{}))
}

func column(values ...int64) []tensor.Tensor {
	return []tensor.Tensor{client.Tensor("x", values, len(values))}
}

func holds[T client.Element](t *testing.T, batch client.Batch, name string, want ...T) {
	t.Helper()
	if got := must(client.Values[T](batch, name)); !slices.Equal(got, want) {
		t.Errorf("%s is %v, want %v", name, got, want)
	}
}

func refused(t *testing.T, err error, code client.Code, words string) {
	t.Helper()
	if failure, ok := errors.AsType[*client.Error](err); !ok || failure.Code != code || !errors.Is(err, code) || !strings.Contains(err.Error(), words) {
		t.Errorf("got the error %v, want the code %s and the words %q", err, code, words)
	}
}

func second[T any](_ T, err error) error { return err }

func TestStepsAndEpisodesReachTheTable(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	must(c.Define(ctx, client.Table, "t", `{"capacity": 8, "episodes": {"terminated": "", "truncated": ""}, "fields": {"x": {"dtype": "int64"}, "y": {"dtype": "int64"}}}`))
	must(c.Append(ctx, "t", append(column(5, 6, 7), client.Tensor("y", []int64{1, 2, 3}, 3), client.Tensor("_stream", []int64{0, 1, 0}, 3))))
	batch := must(c.Get(ctx, "t", []int64{2}, client.Steps("x", -1, 2), client.Step("y", -1), client.Param("pad", "edge")))
	holds[int64](t, batch, "x", 5, 7, 7)
	holds(t, batch, "_mask.x", true, true, false)
	holds[int64](t, batch, "y", 1)
	holds[int64](t, must(c.Episode(ctx, "t", 2)), "_id", 0, 2)
}

func TestEveryTableVerbReachesTheTable(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	if !must(c.Define(ctx, client.Table, "t", ring)).Created || must(c.Define(ctx, client.Table, "t", []byte(ring))).Created {
		t.Error("want only the first Define to create the table")
	}
	holds[int64](t, must(c.Append(ctx, "t", column(5, 6, 1<<62+1))), "_id", 0, 1, 2)
	holds[int64](t, must(c.Update(ctx, "t", append(column(7), client.Tensor("_id", []int64{1}, 1)))), "x", 6)
	holds(t, must(c.Get(ctx, "t", []int64{1, 9})), "_found", true, false)
	holds[int64](t, must(c.Get(ctx, "t", nil)), "x")
	holds[int64](t, must(c.Scan(ctx, "t", client.Param("from", 1))), "x", 7, 1<<62+1)
	holds[int64](t, must(c.Sample(ctx, "t", 2, client.Param("newest", 1), client.Param("fields", []string{}))), "_id", 2, 2)
	holds(t, must(c.Remove(ctx, "t", []int64{1, 9})), "_found", true, false)
	holds[int64](t, must(c.Scan(ctx, "t")), "_id", 0, 2)
	if err := c.Clear(ctx, "t"); err != nil {
		t.Fatal(err)
	}
	got := must(c.List(ctx, client.Table))
	if len(got) != 1 || got[0].Size != 0 || got[0].Appended != 3 || got[0].Fields["x"].DType != tensor.Int64 {
		t.Errorf("listed %+v, want an empty table that has had 3 rows", got)
	}
	must(c.Define(ctx, client.Variable, "v", `{"dtype": "int32", "shape": [3]}`))
	if got := must(c.Describe(ctx, client.Variable, "v")); got.Name != "v" || !strings.Contains(string(got.JSON), "int32") {
		t.Errorf("described %+v, want the variable", got)
	}
}

func TestErrorsCarryTheirCodeAndCause(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	must(c.Define(ctx, client.Table, "t", ring))
	refused(t, second(c.Sample(ctx, "t", 1)), client.NotReady, `"t"`)
	refused(t, second(c.Define(ctx, client.Table, "t", queue)), client.Conflict, "fifo")
	refused(t, second(c.Scan(ctx, "t", client.Param("epoch", "old"))), client.Conflict, "epoch")
	refused(t, second(c.Describe(ctx, client.Table, "t/scan?n=1")), client.NotFound, "t/scan?n=1")
	refused(t, second(c.Describe(ctx, client.Variable, "t")), client.NotFound, `"t"`)
	refused(t, c.Delete(ctx, client.Table, ""), client.Invalid, "empty")
	refused(t, c.Delete(ctx, client.Table, "other"), client.NotFound, "other")
	refused(t, second(c.Snapshot(ctx)), client.Conflict, "--data-dir")
	refused(t, second(c.Append(ctx, "t", []tensor.Tensor{client.Tensor("x", []int64{1, 2}, 3)})), client.Invalid, "2 values")
	refused(t, second(c.Append(ctx, "t", []tensor.Tensor{{Name: "x"}})), client.Invalid, "no dtype")
	empty := must(c.Scan(ctx, "t"))
	refused(t, second(client.Values[float32](empty, "x")), client.Invalid, "int64")
	refused(t, second(client.Values[int64](empty, "y")), client.NotFound, `"x"`)

	foreign := connect(t, http.NotFoundHandler())
	refused(t, second(foreign.List(ctx, client.Table)), client.Internal, "is it a replayring server?")
	for _, address := range []string{"", "127.0.0.1:7420", "localhost:7420", "unix:", "http://", "http://localhost/?a"} {
		refused(t, second(client.New(address, client.Options{})), client.Invalid, "want http://HOST:PORT")
	}
}

// losingReplies runs each request, and drops the connection in place of its first reply.
func losingReplies(next http.Handler, lost *atomic.Int64) http.Handler {
	var seen sync.Map
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, again := seen.LoadOrStore(r.Method+r.URL.String(), true); again {
			next.ServeHTTP(w, r)
			return
		}
		next.ServeHTTP(httptest.NewRecorder(), r)
		lost.Add(1)
		panic(http.ErrAbortHandler)
	})
}

func TestALostReplyRepeatsNoChange(t *testing.T) {
	var lost atomic.Int64
	ctx, c := t.Context(), connect(t, losingReplies(newHandler(""), &lost))
	must(c.Define(ctx, client.Table, "q", queue))
	var writers sync.WaitGroup
	for writer := range int64(4) {
		writers.Go(func() {
			for i := range int64(3) {
				must(c.Append(ctx, "q", column(3*writer+i)))
			}
		})
	}
	writers.Wait()
	var got []int64
	for range 3 {
		got = append(got, must(client.Values[int64](must(c.Sample(ctx, "q", 4)), "x"))...)
	}
	if slices.Sort(got); !slices.Equal(got, []int64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}) || must(c.Describe(ctx, client.Table, "q")).Size != 0 {
		t.Errorf("the queue gave %v, want each of 12 rows once and none left", got)
	}
	if err := c.Delete(ctx, client.Table, "q"); err != nil || lost.Load() != 18 {
		t.Errorf("Delete gave %v after %d lost replies, want success after 18", err, lost.Load())
	}
}

func TestRetriesAndWaitsEnd(t *testing.T) {
	absent := "unix:" + filepath.Join(t.TempDir(), "absent")
	c := must(client.New(absent, client.Options{Retry: 30 * time.Millisecond}))
	refused(t, second(c.List(t.Context(), client.Table)), client.Unavailable, absent)

	c = connect(t, newHandler(""))
	must(c.Define(t.Context(), client.Table, "t", ring))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := c.Sample(ctx, "t", 1, client.Param("timeout", 5*time.Minute)); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("the wait ended with %v, want the context's error", err)
	}
}

func TestTokenTravelsOverTLSAndUnixSockets(t *testing.T) {
	handler := newHandler("secret")
	secure := httptest.NewTLSServer(handler)
	defer secure.Close()
	path := filepath.Join(t.TempDir(), "s")
	local := &httptest.Server{Listener: must(net.Listen("unix", path)), Config: &http.Server{Handler: handler}}
	local.Start()
	defer local.Close()

	trust := secure.Client().Transport.(*http.Transport).TLSClientConfig
	for _, address := range []string{secure.URL + "/", " unix:" + path + "\n"} {
		must(must(client.New(address, client.Options{Token: "secret\n", TLS: trust})).List(t.Context(), client.Graph))
		stranger := must(client.New(address, client.Options{Token: "guess", TLS: trust}))
		refused(t, second(stranger.List(t.Context(), client.Graph)), client.Unauthorized, "token")
	}
	wary := must(client.New(secure.URL, client.Options{Retry: time.Hour}))
	refused(t, second(wary.List(t.Context(), client.Graph)), client.Unavailable, "certificate")
}

func TestEachGoTypeHasTheDTypeOfItsName(t *testing.T) {
	for _, got := range []tensor.Tensor{
		client.Tensor("bool", []bool{true}), client.Tensor("float32", []float32{1}), client.Tensor("float64", []float64{1}),
		client.Tensor("uint8", []uint8{1}), client.Tensor("uint16", []uint16{1}), client.Tensor("uint32", []uint32{1}), client.Tensor("uint64", []uint64{1}),
		client.Tensor("int8", []int8{1}), client.Tensor("int16", []int16{1}), client.Tensor("int32", []int32{1}), client.Tensor("int64", []int64{1}),
	} {
		if got.DType.String() != got.Name {
			t.Errorf("a slice of %s gave the dtype %s", got.Name, got.DType)
		}
	}
}
