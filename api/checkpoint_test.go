package api_test

import (
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
)

func TestEachTokenMaySaveAndRestoreWhatItsRoleAndReachAllow(t *testing.T) {
	s := guardedService(t)
	saved := func(token, lists string) string {
		return s.call("POST /v1/checkpoint", lists, as(token)...).is(200).body
	}
	const reached = `{"tables": ["t"], "variables": ["v"]}`
	s.checkDeeds([]deed{
		{"POST /v1/checkpoint", "", "read train admin"},
		{"POST /v1/checkpoint", "{}", "read train admin"},
		{"POST /v1/checkpoint", reached, readers},
		{"POST /v1/checkpoint", `{"variables": ["v"]}`, "A " + readers},
		{"POST /v1/checkpoint", `{"tables": ["t", "u"]}`, "read train admin"},
		{"POST /v1/restore?replace=true", saved("admin", reached), "admin M"},
		{"POST /v1/restore?replace=true&check=true", saved("admin", reached), "admin M"},
		{"POST /v1/restore?replace=true", saved("admin", `{"variables": ["w"]}`), "admin"},
		{"POST /v1/restore?replace=true", saved("admin", `{"variables": []}`), "admin M"},
		{"POST /v1/restore?replace=true", saved("admin", ""), "admin"},
	})
	s.call("POST /v1/checkpoint", `{"tables": ["absent"]}`, as("M")...).refused(403, "forbidden")
	s.call("POST /v1/restore?replace=true&check=true", saved("R", reached), as("M")...).
		has("tables", `["t"]`, "variables", `["v"]`, "graphs", `["read","sample","scan","size"]`)

	// A token may not replace a graph that lies beyond its reach.
	withSize := saved("admin", reached)
	s.call("DELETE /v1/graphs/size", "", as("admin")...).is(204)
	s.call("PUT /v1/graphs/size", graphOf(`{"id": "n", "op": "size", "table": "u"}`), as("admin")...).is(201)
	s.call("POST /v1/restore?replace=true", withSize, as("M")...).refused(403, "forbidden")
}

// large holds 32 MiB, which is more than the sockets do.
const large = `{"capacity": 32, "fields": {"x": {"dtype": "int64"}, "pad": {"dtype": "uint8", "shape": [1048576], "default": 7}}}`

func largeService(t *testing.T, config api.Config) *service {
	s := serve(t, config, large)
	for range 32 {
		s.direct("POST /v1/tables/t/append", `{"x": 1}`).is(200)
	}
	return s
}

// startPost sends the start of a request on a connection of its own.
func (s *service) startPost(path string, length int, body string) peer {
	return s.connect(fmt.Sprintf("POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", path, length, body))
}

// brokenBody reads a reply of 200 that must not end properly. It calls meanwhile after the status.
func (p peer) brokenBody(meanwhile func()) string {
	p.t.Helper()
	response, err := http.ReadResponse(p.in, nil)
	if err != nil {
		p.t.Fatal(err)
	}
	defer response.Body.Close()
	meanwhile()
	body, err := io.ReadAll(response.Body)
	if err == nil || response.StatusCode != http.StatusOK {
		p.t.Errorf("a reply of %d came whole, with %d bytes", response.StatusCode, len(body))
	}
	return string(body)
}

func TestCheckpointsAreNotBoundedByTheLimitOnBodies(t *testing.T) {
	s := largeService(t, api.Config{MaxBody: 1 << 20})
	saved := s.call("POST /v1/checkpoint", "").is(200).hasHeader("Content-Type", "application/octet-stream").body
	s.call("POST /v1/tables/t/clear", "").is(200)

	// This client reads only once it has sent everything, long after the refusal.
	s.startPost("/v1/restore", len(saved), saved).reply().refused(409, "conflict", "replace=true")
	// And this one stops sending, since the refusal does not wait for the rest.
	s.startPost("/v1/restore", len(saved), saved[:1000]).reply().refused(409, "conflict", "replace=true")

	s.send("POST /v1/restore?replace=true", io.MultiReader(strings.NewReader(saved))).has("tables", `["t"]`, "variables", "[]", "graphs", "[]")
	s.call("GET /v1/tables/t", "").has("size", "32")
}

func TestBadRequestsForCheckpointsSayWhatIsWrong(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	s.call("POST /v1/checkpoint", `{"table": ["t"]}`).refused(422, "invalid", "table")
	s.call("POST /v1/checkpoint", `{"tables": "t"}`).refused(422, "invalid", "tables")
	s.call("POST /v1/checkpoint", `{"tables": ["u"]}`).refused(404, "not_found", `table "u"`)
	s.call("POST /v1/checkpoint?writer=w&seq=1", "").refused(422, "invalid", "unknown parameter")
	saved := s.call("POST /v1/checkpoint", "").is(200).body
	s.call("POST /v1/restore?replace=yes", saved).refused(422, "invalid", "true or false")
	s.call("POST /v1/restore?replace=true", saved, "Content-Encoding", "gzip").refused(400, "malformed", "Content-Encoding")
	s.call("POST /v1/restore", "").refused(400, "malformed", "cut short")
}

func TestACheckpointThatFailsOnTheWayBreaksItsReplyAndSaysWhy(t *testing.T) {
	s := largeService(t, api.Config{})
	body := s.startPost("/v1/checkpoint", 0, "").brokenBody(func() { s.succeed(s.engine.Remove(graph.Table, "t")) })
	if last := body[max(0, len(body)-200):]; !strings.HasSuffix(last, "RRINGERR") || !strings.Contains(last, `"code":"conflict"`) {
		t.Errorf("the reply ended with %q", last)
	}
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestStalledCheckpointsAndRestoresAreEnded(t *testing.T) {
	log := make(logLines, 100)
	s := largeService(t, api.Config{TransferTimeout: time.Second, Logger: slog.New(slog.NewTextHandler(log, nil))})
	checkpoint := s.startPost("/v1/checkpoint", 0, "")
	small := serve(t, api.Config{}, floats).call("POST /v1/checkpoint", "").is(200).body
	s.startPost("/v1/restore?replace=true", len(small), small[:len(small)-1]).reply().refused(400, "malformed", "--transfer-timeout")
	if line := <-log; !strings.Contains(line, "read less than 1 MiB") {
		t.Errorf("the log has %s", line)
	}
	checkpoint.brokenBody(func() {})
	s.direct("GET /v1/tables/t", "").has("size", "32")
}

func TestOnlySoManyCheckpointsAndRestoresRunAtOnce(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	var stalled []peer
	status := func() int { return s.call("POST /v1/checkpoint", "").status }
	eventually(t, "a refusal", func() bool {
		stalled = append(stalled, s.startPost("/v1/restore", 100, "RRING"))
		return status() == 429
	})
	for _, conn := range stalled {
		conn.Close()
	}
	if eventually(t, "room", func() bool { return status() == 200 }); len(stalled) < 16 {
		t.Errorf("%d restores were enough for a refusal", len(stalled))
	}
}
