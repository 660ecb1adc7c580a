package api_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/replayring/replayring/api"
)

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// direct is call with no connection, and so with no deadline.
func (s *service) direct(line, body string) reply {
	method, path, _ := strings.Cut(line, " ")
	recorder := httptest.NewRecorder()
	s.handler.ServeHTTP(recorder, httptest.NewRequest(method, "http://localhost"+path, strings.NewReader(body)))
	return reply{s.t, recorder.Code, recorder.Header(), recorder.Body.String()}
}

func (r reply) into(value any) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.is(200).body), value); err != nil {
		r.t.Fatal(err)
	}
}

// peer is a connection whose every byte the test writes.
type peer struct {
	t *testing.T
	net.Conn
	in *bufio.Reader
}

func (s *service) connect(sent string) peer {
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, sent) // a failure shows in what is read
	return peer{s.t, conn, bufio.NewReader(conn)}
}

func head(line string) string { return line + " HTTP/1.1\r\nHost: localhost\r\n\r\n" }

func (p peer) reply() reply {
	p.t.Helper()
	response, err := http.ReadResponse(p.in, nil)
	if err != nil {
		p.t.Fatal(err)
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return reply{p.t, response.StatusCode, response.Header, string(text)}
}

// dropped reads until the server closes the connection.
func (p peer) dropped() {
	p.t.Helper()
	if _, err := io.Copy(io.Discard, p.in); err != nil && strings.Contains(err.Error(), "timeout") {
		p.t.Fatal("the connection is still open")
	}
}

func TestSilentClientsAreDropped(t *testing.T) {
	const brief = 100 * time.Millisecond
	s := serve(t, api.Config{TransferTimeout: brief, IdleTimeout: brief, MaxBody: 1000, MaxInFlight: 2001}, floats)
	const partial = "POST /v1/tables/t/append HTTP/1.1\r\nHost: localhost\r\n"
	for _, p := range []peer{
		s.connect(""),
		s.connect(partial),
		s.connect(partial + "Content-Length: 1000\r\n\r\n{\"x\": 1}"),
		s.connect(partial + "Transfer-Encoding: chunked\r\n\r\n8\r\n{\"x\": 1}\r\n"),
		s.connect(head("GET /healthz")),
	} {
		p.dropped()
	}
	s.direct("POST /v1/tables/t/append", fmt.Sprintf("%-1000s", `{"x": 2}`)).has("_id", "[0]")
}

func TestAClientThatReadsNoRepliesOfAnyRouteIsDropped(t *testing.T) {
	s := serve(t, api.Config{TransferTimeout: 100 * time.Millisecond}, floats)
	for _, line := range []string{"GET /static/style.css", "POST /v1/tables/t/scan?" + strings.Repeat("x", 3000) + "=1"} {
		p := s.connect("")
		for requests := []byte(strings.Repeat(head(line), 100)); ; {
			if _, err := p.Write(requests); err != nil && strings.Contains(err.Error(), "timeout") {
				t.Fatalf("%.30s: the connection is still open", line)
			} else if err != nil {
				break
			}
		}
	}
}

func TestAtTheLimitANewConnectionReplacesAnIdleOneOrIsRefused(t *testing.T) {
	s := serve(t, api.Config{MaxConnections: 2}, queue)
	const waits = "POST /v1/tables/t/sample?n=1&timeout=5m"
	waiting := func(n string) {
		eventually(t, n+" waiters", func() bool { return s.direct("GET /v1/tables/t", "").value("waiting") == n })
	}
	first := s.connect(head(waits))
	waiting("1")
	silent := s.connect("GET /hea")
	second := s.connect("POST /v1/tables/t/append HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 8\r\n\r\n")
	silent.dropped()
	second.reply().is(100)

	var excess []peer
	for range 65 {
		excess = append(excess, s.connect(""))
	}
	excess[0].dropped()
	refused := s.connect(head("GET /v1/tables"))
	refused.reply().refused(429, "not_ready", "--max-connections")
	refused.dropped()

	_, _ = io.WriteString(second, `{"x": 1}`)
	second.reply().has("_id", "[0]")
	first.reply().has("x", "[1]")
	eventually(t, "a new connection to be served", func() bool { return s.connect(head("GET /v1/tables")).reply().status == 200 })
}

func TestTheTextOfAJSONReplyIsBoundedBeforeAnythingChanges(t *testing.T) {
	const limit = 2000
	s := serve(t, api.Config{MaxBody: limit}, `{"capacity": 4, "fields": {"x": {"dtype": "bool", "shape": [400]}}, "sampler": {"kind": "fifo"}}`)
	s.call("POST /v1/tables/t/append", `{"x": [`+strings.Repeat("0,", 399)+`0]}`).is(200)
	const takes = "POST /v1/tables/t/sample?n=1&writer=w&seq=0"
	s.call(takes, "").refused(413, "too_large", "JSON", binary)
	s.call("GET /v1/tables/t", "").has("size", "1")
	s.call(takes, "", "Accept", binary).is(200)
	s.call(takes, "").refused(413, "too_large", "JSON")

	s.call("PUT /v1/graphs/g", `{"inputs": {"x": {"dtype": "uint8", "shape": [-1, -1]}}, "nodes": [], "outputs": {"x": "x"}}`).is(201)
	empty := func(rows int) reply {
		x := rowOf(0, 0)
		x.Shape = []int{rows, 0}
		return s.call("POST /v1/graphs/g/run", safetensors(x), "Content-Type", binary)
	}
	if text := empty(664).is(200).body; len(text) != limit {
		t.Errorf("the longest reply has %d bytes, want %d", len(text), limit)
	}
	empty(665).refused(413, "too_large")
	empty(1<<30).refused(413, "too_large")
}

func TestALargeZstdWindowIsRefusedBeforeItIsAllocated(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 1 << 20}, floats)
	const row = `{"x": 1}`
	// A frame with a window of 1 GiB, and one raw block.
	frame := "\x28\xb5\x2f\xfd\x00\xa0" + string([]byte{byte(len(row)<<3 | 1), 0, 0}) + row
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	s.call("POST /v1/tables/t/append", frame, "Content-Encoding", "zstd").refused(413, "too_large", "window")
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 4<<20 {
		t.Errorf("the request allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}

func TestZstdFramesDecodeWhateverTheySayOfTheirSize(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 1 << 20}, floats)
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
	padded := func(x, size int) string { return fmt.Sprintf(`{"x": %d}`, x) + strings.Repeat(" ", size) + "\n" }
	sized := func(text string) string { return string(encoder.EncodeAll([]byte(text), nil)) }
	streamed := func(text string) string {
		var packed bytes.Buffer
		encoder.Reset(&packed)
		_, _ = io.WriteString(encoder, text)
		encoder.Flush()
		encoder.Close()
		return packed.String()
	}
	const line = "POST /v1/tables/t/append"
	s.call(line, sized(padded(1, 500))+streamed(padded(2, 300_000))+sized(padded(3, 300_000)), "Content-Encoding", "zstd").is(200)
	s.call(line, streamed(padded(4, 1<<20-9)), "Content-Encoding", "zstd").is(200)
	for _, pack := range []func(string) string{sized, streamed} {
		s.call(line, pack(padded(5, 1<<20-8)), "Content-Encoding", "zstd").refused(413, "too_large")
	}
	s.call("POST /v1/tables/t/scan", "").has("x", "[1.0,2.0,3.0,4.0]")
}

func TestAVariableThatFitsABodyCanBeAssigned(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 1000}, floats)
	s.call("PUT /v1/variables/v", `{"dtype": "uint8", "shape": [900]}`).is(201)
	for i, accept := range []string{binary, "application/json"} {
		value := rowOf(900, byte(100+i))
		value.Name = "value"
		s.call("POST /v1/variables/v/assign", safetensors(value), "Content-Type", binary, "Accept", accept).is(200)
		if got := s.call("GET /v1/variables/v", "", "Accept", binary).is(200).body; !strings.Contains(got, string(value.Data)) {
			t.Errorf("Accept %s: the value is not the assigned one", accept)
		}
	}
}

func TestAListingIsBoundedAsAnyReplyIs(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 1000}, floats)
	for i := 0; ; i++ {
		listing := s.call("GET /v1/tables", "")
		if listing.status != 200 && i > 1 {
			listing.refused(413, "too_large", "listing", "--max-body")
			break
		}
		if len(listing.is(200).body) > 1000 {
			t.Fatalf("a listing has %d bytes", len(listing.body))
		}
		s.call(fmt.Sprint("PUT /v1/tables/t", i), floats).is(201)
	}
	s.call("GET /v1/tables/t0", "").is(200)
}
