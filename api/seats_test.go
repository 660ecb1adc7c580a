package api_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
)

const paced = `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "prioritized"}, "min_size": 0,
	"rate_limit": {"samples_per_insert": 1, "tolerance": 1}}`

func post(target, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", target, len(body), body)
}

// crowd sends a request that has to wait, again and again on new connections, until one is refused. It returns those that wait.
func (s *service) crowd(request string, words ...string) (waiters []peer) {
	s.t.Helper()
	for {
		p, answered := s.connect(request), make(chan struct{})
		go func() {
			defer close(answered)
			_, _ = p.in.Peek(1)
		}()
		refused := false
		eventually(s.t, "a wait or a refusal", func() bool {
			select {
			case <-answered:
				refused = true
			default:
			}
			return refused || len(s.engine.Waiters()) > len(waiters)
		})
		if refused {
			p.reply().refused(429, "not_ready", words...)
			return waiters
		}
		waiters = append(waiters, p)
	}
}

func TestWaitingRequestsLeaveRoomForTheLargestBody(t *testing.T) {
	const limit, appends, samples = 10_000, "/v1/tables/t/append?timeout=5m", "/v1/tables/t/sample?n=1&timeout=5m"
	const row, update = `{"x": 1}`, `{"_id": [0], "_priority": [1]}`
	padded := func(body string, size int) string { return body + strings.Repeat(" ", size-len(body)) }
	for name, c := range map[string]struct{ table, first, waits, waitsWith, frees, freesWith string }{
		"actors under a rate limit":   {paced, row, appends, row, samples, update},
		"actors at a full queue":      {queue, `{"x": [1, 2, 3, 4, 5, 6, 7, 8]}`, appends, row, samples, "{}"},
		"trainers under a rate limit": {paced, "", samples, update, appends, row},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, api.Config{MaxBody: limit}, c.table)
			s.call("POST "+appends, c.first).is(200)
			waiters := s.crowd(post(c.waits, padded(c.waitsWith, limit/10)), "cannot wait", "--max-in-flight")
			if len(waiters) != 4 { // a JSON body counts five times
				t.Fatalf("%d requests wait, want 4", len(waiters))
			}
			s.call("POST "+c.frees, padded(c.freesWith, limit)).is(200)
			eventually(t, "a waiter to go on", func() bool { return len(s.engine.Waiters()) < len(waiters) })
		})
	}
}

func TestWaitingRequestsLeaveAConnectionAndGiveTheirSeatsBack(t *testing.T) {
	s := serve(t, api.Config{MaxConnections: 8}, queue)
	if waiters := s.crowd(head("POST /v1/tables/t/sample?n=1&timeout=5m"), "cannot wait", "--max-connections"); len(waiters) != 7 {
		t.Fatalf("%d requests wait, want 7", len(waiters))
	}
	eventually(t, "the append", func() bool { // the refused connection may not have been closed yet
		return s.connect(post("/v1/tables/t/append", `{"x": [1, 2, 3, 4, 5, 6, 7]}`)).reply().status == 200
	})
	eventually(t, "the waiters to go on", func() bool { return s.direct("GET /v1/tables/t", "").value("size") == "0" })
	eventually(t, "a seat", func() bool {
		return !strings.Contains(s.direct("POST /v1/tables/t/sample?n=1&timeout=1ms", "").body, "cannot wait")
	})
}
