package api_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
)

func TestBadParametersAreRefusedByName(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	for query, says := range map[string]string{
		"betta=1":               "betta",
		"timeout=5":             "unit",
		"timeout=-1s":           "timeout",
		"timeout=301s":          "5m",
		"timeout=1s&timeout=2s": "2 times",
		"epoch=":                `"epoch" has no value`,
		"writer=w":              "seq",
		"seq=1":                 "writer",
		"writer=w&seq=-1":       `seq is "-1"`,
		"writer=w&seq=1.5":      `seq is "1.5"`,
		"fields=nope":           "nope",
	} {
		s.call("POST /v1/tables/t/append?"+query, `{"x": 1}`).refused(422, "invalid", says)
	}
	s.call("POST /v1/tables/t/append?a=%zz", `{"x": 1}`).refused(400, "malformed", "query")
	for _, line := range []string{"GET /v1/tables", "PUT /v1/tables/t", "DELETE /v1/tables/t", "GET /v1/sources", "POST /v1/snapshot"} {
		s.call(line+"?dry_run=true", floats).refused(422, "invalid", "dry_run")
	}
	s.call("GET /v1/tables/t", "").has("appended", "0")
}

func TestFieldsLimitsAReply(t *testing.T) {
	s := serve(t, api.Config{}, `{"capacity": 1, "fields": {"a": {"dtype": "int8"}, "b": {"dtype": "int8"}, "c": {"dtype": "int8"}}}`)
	s.call("POST /v1/tables/t/append", `{"a": 1, "b": 2, "c": 3}`).is(200)
	for _, query := range []string{"fields=a,c", "fields=a,+c", "fields=c&fields=a"} {
		s.call("POST /v1/tables/t/scan?"+query, "").has("a", "[1]", "b", "", "c", "[3]", "_id", "[0]")
	}
	s.call("POST /v1/tables/t/scan?fields=", "").has("a", "", "b", "", "c", "", "_id", "[0]")
}

func TestAnEpochFromAnEarlierLifeTouchesNothing(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	old := s.call("GET /v1/tables/t", "").header.Get("Replayring-Epoch")
	s.call("POST /v1/tables/t/append?epoch="+old, `{"x": 1}`).is(200).hasHeader("Replayring-Epoch", old)
	s.call("DELETE /v1/tables/t?epoch="+old, "").is(204)
	current := s.call("PUT /v1/tables/t", floats).is(201).header.Get("Replayring-Epoch")
	for line, body := range map[string]string{
		"POST /v1/tables/t/append": `{"x": 1}`, "PATCH /v1/tables/t": `{"min_size": 2}`, "DELETE /v1/tables/t": "", "GET /v1/tables/t": "",
	} {
		s.call(line+"?epoch="+old, body).refused(409, "conflict", "epoch").hasHeader("Replayring-Epoch", current)
	}
	s.call("GET /v1/tables/t?epoch="+current, "").has("appended", "0", "min_size", "1")
}

func TestARetryAppliesOnce(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	for range 2 {
		s.call("POST /v1/tables/t/append?writer=actor&seq=0", `{"x": [1, 2]}`).has("_id", "[0,1]")
		s.call("POST /v1/tables/t/sample?n=1&writer=trainer&seq=7", "").has("x", "[1]")
	}
	s.call("POST /v1/tables/t/sample?n=1&writer=trainer&seq=6", "").refused(409, "already_applied")
	s.call("POST /v1/tables/t/scan", "").has("x", "[2]")
}

func TestARefusalSaysWhetherItsSeqWasApplied(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 512}, queue)
	s.call("POST /v1/tables/t/append?writer=actor&seq=3", `{"x": [1]}`).is(200)
	for seq, applied := range map[string]string{"2": "true", "3": "true", "4": "false"} {
		for route, body := range map[string]string{"tables/t/append": strings.Repeat(" ", 513), "graphs/gone/run": ""} {
			if got := s.call("POST /v1/"+route+"?writer=actor&seq="+seq, body).value("applied"); got != applied {
				t.Errorf("%s with seq %s: applied is %s, want %s", route, seq, got, applied)
			}
		}
	}
}

func TestARequestWhoseReplyIsNotKeptStillAppliesOnce(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/tables/t/append", `{"x": [1]}`).is(200)
	const update = "POST /v1/tables/t/update?writer=w&seq=5&keep=false"
	s.call(update, `{"_id": [0], "x": [2]}`).has("x", "[1]")
	s.call("POST /v1/tables/t/update", `{"_id": [0], "x": [3]}`).is(200)
	s.call(update, `{"_id": [0], "x": [2]}`).refused(409, "already_applied")
	s.call("POST /v1/tables/t/scan?keep=0", "").refused(422, "invalid", "true or false")
	s.call("POST /v1/tables/t/scan", "").has("x", "[3]")
}

// watch returns a server for the same handler, which signals when a request starts and when it ends.
func (s *service) watch() (url string, events <-chan struct{}) {
	signals := make(chan struct{}, 2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		signals <- struct{}{}
		s.handler.ServeHTTP(w, r)
		signals <- struct{}{}
	}))
	s.t.Cleanup(server.Close)
	return server.URL, signals
}

// post sends a request in the background. The reply is the body, or the error.
func (s *service) post(ctx context.Context, url, body string) <-chan string {
	reply := make(chan string, 1)
	go func() {
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(body))
		response, err := s.client.Do(request)
		if err != nil {
			reply <- err.Error()
			return
		}
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		reply <- string(text)
	}()
	return reply
}

func TestATimeoutWaitsForRows(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/tables/t/sample?n=1&timeout=1ms", "").refused(429, "not_ready")
	url, events := s.watch()
	reply := s.post(t.Context(), url+"/v1/tables/t/sample?n=1&timeout=5m", "")
	<-events
	s.call("POST /v1/tables/t/append", `{"x": 7}`).is(200)
	if got := <-reply; !strings.Contains(got, `"x":[7]`) {
		t.Errorf("got %s, want the row", got)
	}
}

func TestAWaiterWhoseClientHasGoneTakesNothing(t *testing.T) {
	for _, body := range []string{"", "{}"} {
		s := serve(t, api.Config{}, queue)
		url, events := s.watch()
		ctx, leave := context.WithCancel(t.Context())
		reply := s.post(ctx, url+"/v1/tables/t/sample?n=1&timeout=5m", body)
		<-events
		leave()
		<-reply
		<-events
		s.call("POST /v1/tables/t/append", `{"x": 7}`).is(200)
		s.call("GET /v1/tables/t", "").has("size", "1", "sampled", "0")
	}
}

func TestARequestWhoseClientHasAlreadyGoneTakesNothing(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/tables/t/append", `{"x": 7}`).is(200)
	ctx, leave := context.WithCancel(t.Context())
	leave()
	s.handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/v1/tables/t/sample?n=1", nil))
	s.call("GET /v1/tables/t", "").has("size", "1")
	if metrics := s.call("GET /metrics", "").is(200).body; !strings.Contains(metrics, `code="unavailable"`) {
		t.Errorf("the request is not counted as unavailable:\n%s", metrics)
	}
}
