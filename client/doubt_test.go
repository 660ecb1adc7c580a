package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

// losingOneReply applies the first request that is no GET and drops its reply. Then it hands those to later.
func losingOneReply(next http.Handler, meanwhile func(), later http.Handler) http.Handler {
	var lost atomic.Bool
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodGet:
			next.ServeHTTP(w, r)
		case lost.Swap(true):
			later.ServeHTTP(w, r)
		default:
			next.ServeHTTP(httptest.NewRecorder(), r)
			meanwhile()
			panic(http.ErrAbortHandler)
		}
	})
}

func TestAChangeInDoubtIsNotReportedAsRefused(t *testing.T) {
	ctx := t.Context()
	for verb, call := range map[string]func(*client.Client) error{
		"append": func(c *client.Client) error { return second(c.Append(ctx, "q", column(1))) },
		"sample": func(c *client.Client) error { return second(c.Sample(ctx, "q", 1)) },
		"remove": func(c *client.Client) error { return second(c.Remove(ctx, "q", []int64{0})) },
		"clear":  func(c *client.Client) error { return c.Clear(ctx, "q") },
		"define": func(c *client.Client) error { return second(c.Define(ctx, client.Table, "t", ring)) },
		"tune":   func(c *client.Client) error { return second(c.Tune(ctx, "q", `{"min_size": 2}`)) },
		"delete": func(c *client.Client) error { return c.Delete(ctx, client.Table, "q") },
	} {
		for code, status := range map[client.Code]int{client.Unauthorized: 401, client.TooLarge: 413, client.NotReady: 429, client.OutOfSpace: 507} {
			handler := newHandler("")
			direct := connect(t, handler)
			must(direct.Define(ctx, client.Table, "q", queue))
			must(direct.Append(ctx, "q", column(0)))
			server := httptest.NewServer(losingOneReply(handler, func() {}, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				http.Error(w, fmt.Sprintf(`{"code": %q, "detail": "no"}`, string(code)), status)
			})))
			err := call(must(client.New(server.URL, client.Options{Retry: 15 * time.Millisecond})))
			if server.Close(); errors.Is(err, code) {
				t.Errorf("%s was reported as %s", verb, code)
			}
			refused(t, err, client.Unavailable, "may have been applied")
		}
	}
}

func TestARefusalAfterTheServerHasLookedSettlesTheDoubt(t *testing.T) {
	ctx, handler := t.Context(), newHandler("")
	must(connect(t, handler).Define(ctx, client.Table, "q", queue))
	refused(t, second(connect(t, losingOneReply(handler, func() {}, handler)).Sample(ctx, "q", 1)), client.NotReady, `"q"`)
	refused(t, second(connect(t, losingOneReply(handler, func() {}, handler)).Append(ctx, "absent", column(1))), client.NotFound, "absent")

	// This one was applied, to a table that has gone since.
	remove := func() { must(0, connect(t, handler).Delete(ctx, client.Table, "q")) }
	refused(t, second(connect(t, losingOneReply(handler, remove, handler)).Append(ctx, "q", column(1))), client.Unavailable, "may have been applied")
}

func TestARepeatedDeleteSparesWhatWasMadeMeanwhile(t *testing.T) {
	for kind, definition := range map[client.Kind]string{client.Table: ring, client.Variable: `{"dtype": "bool"}`, client.Graph: `{}`} {
		ctx, handler := t.Context(), newHandler("")
		direct := connect(t, handler)
		define := func() { must(direct.Define(ctx, kind, "x", definition)) }
		define()
		if err := connect(t, losingOneReply(handler, define, handler)).Delete(ctx, kind, "x"); err != nil || len(must(direct.List(ctx, kind))) != 1 {
			t.Errorf("%s: got %v and %d left, want success and the new one", kind, err, len(must(direct.List(ctx, kind))))
		}
	}
}

func TestWritersCountByOneAndNameTheLastAcknowledged(t *testing.T) {
	var mu sync.Mutex
	var queries []url.Values
	ctx, handler, arrived, release := t.Context(), newHandler(""), make(chan struct{}), make(chan struct{})
	c := connect(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		if strings.HasSuffix(r.URL.Path, "/append") {
			queries = append(queries, r.URL.Query())
		}
		mu.Unlock()
		if r.URL.Query().Has("timeout") {
			close(arrived)
			<-release
		}
		handler.ServeHTTP(w, r)
	}))
	must(c.Define(ctx, client.Table, "t", ring))
	must(c.Append(ctx, "t", column(0)))
	must(c.Scan(ctx, "t"))
	must(c.Sample(ctx, "t", 1))
	refused(t, second(c.Append(ctx, "absent", column(0))), client.NotFound, "absent")
	var slow sync.WaitGroup
	slow.Go(func() { must(c.Append(ctx, "t", column(0), client.Param("timeout", time.Minute))) })
	<-arrived
	must(c.Append(ctx, "t", column(0)))
	close(release)
	slow.Wait()

	var got []string
	for _, q := range queries {
		got = append(got, strings.Replace(q.Get("seq")+"/"+q.Get("after"), queries[0].Get("writer"), "first", 1))
	}
	if want := "0/ 1/ 1/ 0/first:0"; strings.Join(got, " ") != want {
		t.Errorf("seq/after were %q, want %s", got, want)
	}
}

func TestABatchsEpochSuitsTablesAndGraphs(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	table := must(c.Define(ctx, client.Table, "t", ring))
	must(c.Define(ctx, client.Table, "u", ring))
	must(c.Define(ctx, client.Graph, "g", `{"nodes": [{"id": "a", "op": "size", "table": "t"}, {"id": "b", "op": "size", "table": "u"}]}`))
	added, ran := must(c.Append(ctx, "t", column(1))), must(c.Run(ctx, "g", []tensor.Tensor{}))
	if added.Epoch != table.Timeline || !strings.HasPrefix(added.Epoch, table.Epoch+".") {
		t.Errorf("the batch has the epoch %s, and the table the timeline %s", added.Epoch, table.Timeline)
	}
	holds(t, must(c.Get(ctx, "t", []int64{0}, client.Param("epoch", ran.Epoch))), "_found", true)
	must(c.Run(ctx, "g", nil, client.Param("epoch", ran.Epoch)))
	must(c.Run(ctx, "g", nil, client.Param("epoch.t", ran.Epoch)))
	refused(t, second(c.Run(ctx, "g", nil, client.Param("epoch.u", added.Epoch))), client.Conflict, `"u"`)
	must(c.Define(ctx, client.Table, "other", ring))
	refused(t, second(c.Scan(ctx, "other", client.Param("epoch", ran.Epoch))), client.Conflict, "epoch")
}

func TestHTTPSToAPlainPortIsNotRetried(t *testing.T) {
	c := must(client.New(strings.Replace(serverURL, "http:", "https:", 1), client.Options{Retry: time.Hour}))
	err := second(c.Append(t.Context(), "t", column(1)))
	if refused(t, err, client.Unavailable, "TLS"); strings.Contains(err.Error(), "may have been") {
		t.Errorf("got %v, though nothing was sent", err)
	}
}

// delayingOne drops the connection of the first POST and holds that request back. arrive lets it reach next.
// before is called ahead of each later request.
func delayingOne(next http.Handler, before func(r *http.Request)) (_ http.Handler, arrive func()) {
	var delayed atomic.Pointer[http.Request]
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if delayed.Load() == nil {
			held := httptest.NewRequest(r.Method, "http://localhost"+r.RequestURI, bytes.NewReader(must(io.ReadAll(r.Body))))
			held.Header = r.Header.Clone()
			delayed.Store(held)
			panic(http.ErrAbortHandler)
		}
		before(r)
		next.ServeHTTP(w, r)
	}), func() { next.ServeHTTP(httptest.NewRecorder(), delayed.Load()) }
}

func TestARequestThatArrivesAfterItsRetryWasRefusedLosesNoRowsOfAQueue(t *testing.T) {
	ctx := t.Context()
	for name, takeTwo := range map[string]func(*client.Client) (client.Batch, error){
		"sample": func(c *client.Client) (client.Batch, error) { return c.Sample(ctx, "q", 2) },
		"graph":  func(c *client.Client) (client.Batch, error) { return c.Run(ctx, "take", nil) },
	} {
		for _, when := range []string{"after the call", "during the call"} {
			t.Run(name+" "+when, func(t *testing.T) {
				handler := newHandler("")
				direct := connect(t, handler)
				must(direct.Define(ctx, client.Table, "q", queue))
				must(direct.Define(ctx, client.Graph, "take", `{"nodes": [{"id": "s", "op": "sample", "table": "q", "n": 2}], "outputs": {"x": "s.x"}}`))
				var arrive func()
				late := sync.OnceFunc(func() {
					must(direct.Append(ctx, "q", column(0, 1, 2, 3)))
					arrive()
				})
				var link http.Handler
				link, arrive = delayingOne(handler, func(r *http.Request) {
					if when == "during the call" && strings.HasSuffix(r.URL.Path, "/withdraw") {
						late()
					}
				})
				c := connect(t, link)
				if when == "after the call" {
					refused(t, second(takeTwo(c)), client.NotReady, `"q"`)
					late()
				}
				holds[int64](t, must(takeTwo(c)), "x", 0, 1)
				holds[int64](t, must(takeTwo(c)), "x", 2, 3)
			})
		}
	}
}

func TestAnAppendThatWasReportedAsRefusedIsNeverApplied(t *testing.T) {
	ctx, handler := t.Context(), newHandler("")
	link, arrive := delayingOne(handler, func(*http.Request) {})
	c, direct := connect(t, link), connect(t, handler)
	refused(t, second(c.Append(ctx, "t", column(1))), client.NotFound, `"t"`)
	must(direct.Define(ctx, client.Table, "t", ring))
	arrive()
	must(c.Append(ctx, "t", column(2)))
	holds[int64](t, must(c.Scan(ctx, "t")), "x", 2)
}

func TestARefusedRetryThatCannotBeWithdrawnStaysInDoubt(t *testing.T) {
	handler := newHandler("")
	link, _ := delayingOne(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/withdraw") {
			r.URL.Path = "/as/in/an/older/server"
		}
		handler.ServeHTTP(w, r)
	}), func(*http.Request) {})
	refused(t, second(connect(t, link).Append(t.Context(), "absent", column(1))), client.Unavailable, "may have been applied")
}
