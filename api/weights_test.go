package api_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

var weightsOf = graphtest.WeightsOf

// fileOf returns a version of weightsOf(size) in which every byte has one value.
func fileOf(size int, value byte) string {
	return string(graphtest.WeightsFile(bytes.Repeat([]byte{value}, size)))
}

// serveWeights returns a service with the weights w, whose version 0 is zeros.
func serveWeights(t *testing.T, config api.Config, size int) *service {
	s := serve(t, config, floats)
	s.call("PUT /v1/variables/w", weightsOf(size)).is(201)
	s.call("POST /v1/variables/w/publish", fileOf(size, 0)).has("_version", "0")
	return s
}

func (s *service) holdsWeights(version int, file string) {
	s.t.Helper()
	if got := s.call("GET /v1/variables/w/fetch", "").is(200).hasHeader("Replayring-Version", fmt.Sprint(version)); got.body != file {
		s.t.Fatalf("version %d is %.100q, want %.100q", version, got.body, file)
	}
}

// begin sends the start of a request on a connection of its own.
func (s *service) begin(line string, length int, start string) *net.TCPConn {
	s.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	if err == nil {
		s.t.Cleanup(func() { conn.Close() })
		_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", line, length, start)
	}
	if err != nil {
		s.t.Fatal(err)
	}
	return conn.(*net.TCPConn)
}

func (s *service) replyOn(conn net.Conn) *http.Response {
	s.t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		s.t.Fatal(err)
	}
	return response
}

func TestWeightsHaveNoValueUntilTheFirstPublish(t *testing.T) {
	s := serve(t, api.Config{}, floats)
	if got := s.call("PUT /v1/variables/w", weightsOf(3)).is(201).value("weights"); got != `{"tensors":1,"version":-1}` {
		t.Errorf("the figures are %s", got)
	}
	s.call("GET /v1/variables/w", "").has("_version", "-1", "value", "")
	s.call("GET /v1/variables/w/fetch", "").refused(429, "not_ready", "no value yet")
	s.call("POST /v1/variables/w/publish?if_version=-1", fileOf(3, 1)).has("_version", "0")
	s.call("POST /v1/variables/w/publish?if_version=-1", fileOf(3, 2)).refused(409, "aborted", "version 0, not -1")
	s.holdsWeights(0, fileOf(3, 1))
}

func TestWeightsMayBeLargerThanEveryLimitOnARequest(t *testing.T) {
	const size = 3<<20 + 5
	s := serveWeights(t, api.Config{MaxBody: 1024}, size)
	s.send("POST /v1/variables/w/publish", io.MultiReader(strings.NewReader(fileOf(size, 1)))).has("_version", "1") // in chunks
	s.holdsWeights(1, fileOf(size, 1))
}

func TestARefusedPublishChangesNothing(t *testing.T) {
	s, file := serveWeights(t, api.Config{}, 3), fileOf(3, 1)
	const publish = "POST /v1/variables/w/publish"
	for cut := range file {
		s.call(publish, file[:cut]).refused(400, "malformed", "did not arrive whole")
	}
	s.call(publish, file+"!").refused(400, "malformed", "goes on after the 3 bytes")
	s.call(publish, `{"x": [1, 2, 3]}`).refused(400, "malformed", "must be a safetensors file")
	s.call(publish, fileOf(4, 1)).refused(422, "invalid", `"x" is uint8 [3], not uint8 [4]`)
	s.call(publish, file, "Content-Encoding", "gzip").refused(400, "malformed", "Content-Encoding")
	s.call(publish+"?epoch=0", file).refused(409, "conflict")
	s.call(publish+"?fields=x", file).refused(422, "invalid", "fields")
	s.call("POST /v1/variables/w/assign", `{"value": [1, 2, 3]}`).refused(422, "invalid", "use publish")
	s.holdsWeights(0, fileOf(3, 0))

	s.call("PUT /v1/variables/v", counter).is(201)
	s.call("POST /v1/variables/v/publish", file).refused(422, "invalid", "use assign")
	s.call("GET /v1/variables/v/fetch", "").refused(422, "invalid", "not weights")
	s.call("GET /v1/variables/v/layout", "").refused(422, "invalid", "not weights")
}

func TestARepeatedPublishAppliesOnce(t *testing.T) {
	s := serveWeights(t, api.Config{}, 3)
	for value := range byte(2) {
		s.call("POST /v1/variables/w/publish?writer=a&seq=0", fileOf(3, 1+value)).has("_version", "1")
		s.call("POST /v1/variables/w/publish", fileOf(3, 9)).has("_version", fmt.Sprint(2+value))
	}
	s.holdsWeights(3, fileOf(3, 9))
}

func TestPublishersThatOverlapOrDieLeaveWholeVersions(t *testing.T) {
	const size = 1000
	s, file := serveWeights(t, api.Config{}, size), fileOf(size, 1)
	slow := s.begin("POST /v1/variables/w/publish", len(file), file[:size/2])
	dying := s.begin("POST /v1/variables/w/publish", len(file), fileOf(size, 2)[:size/2])
	s.call("POST /v1/variables/w/publish", fileOf(size, 3)).has("_version", "1")
	_ = dying.CloseWrite()
	refusal := s.replyOn(dying)
	if refusal.Body.Close(); refusal.StatusCode != 400 {
		t.Errorf("half a file gets the status %d", refusal.StatusCode)
	}
	s.holdsWeights(1, fileOf(size, 3))
	_, _ = io.WriteString(slow, file[size/2:])
	s.replyOn(slow).Body.Close()
	s.holdsWeights(2, file)
}

func TestStalledReadersHoldUpNoPublisherAndSeeNoOtherVersion(t *testing.T) {
	const size, versions = 16 << 20, 5 // more than a socket holds
	s := serveWeights(t, api.Config{}, size)
	var stalled []io.ReadCloser
	for version := range byte(versions) {
		reader := s.begin("GET /v1/variables/w/fetch", 0, "")
		stalled = append(stalled, s.replyOn(reader).Body) //nolint:bodyclose // closed below
		s.call("POST /v1/variables/w/publish", fileOf(size, version+1)).has("_version", fmt.Sprint(version+1))
	}
	cut := 0
	for version, body := range stalled {
		got, err := io.ReadAll(body)
		if body.Close(); !strings.HasPrefix(fileOf(size, byte(version)), string(got)) {
			t.Errorf("the reader of version %d got bytes of another", version)
		}
		if err != nil {
			cut++
		}
	}
	if cut != versions-3 {
		t.Errorf("%d of %d readers were cut off, want all but 3", cut, versions)
	}
}

func TestDeletingWeightsEndsTheirTransfers(t *testing.T) {
	const size = 16 << 20
	s := serveWeights(t, api.Config{}, size)
	reply := s.replyOn(s.begin("GET /v1/variables/w/fetch", 0, ""))
	defer reply.Body.Close()
	s.call("DELETE /v1/variables/w", "").is(204)
	if _, err := io.ReadAll(reply.Body); err == nil {
		t.Error("the reader got the whole of deleted weights")
	}
}

func TestEachTokenMayDoWithWeightsWhatItsRoleAndReachAllow(t *testing.T) {
	s := guardedService(t)
	for _, gone := range []string{"graphs/read", "graphs/assign", "graphs/add", "variables/v", "variables/w"} {
		s.call("DELETE /v1/"+gone, "", as("admin")...).is(204)
	}
	for _, name := range []string{"v", "w"} {
		s.call("PUT /v1/variables/"+name, weightsOf(3), as("admin")...).is(201)
		s.call("POST /v1/variables/"+name+"/publish", fileOf(3, 0), as("admin")...).is(200)
	}
	for _, d := range []deed{
		{"PUT /v1/variables/v", weightsOf(3), everyone},
		{"GET /v1/variables/v/layout", "", everyone},
		{"GET /v1/variables/w/layout", "", "append read train admin"},
		{"GET /v1/variables/v/fetch", "", "A " + readers},
		{"GET /v1/variables/w/fetch", "", "read train admin"},
		{"POST /v1/variables/v/publish", fileOf(3, 1), trainers},
		{"POST /v1/variables/w/publish", fileOf(3, 1), "train admin"},
	} {
		for _, token := range tokens {
			before, want := s.state(), map[bool]int{true: 200, false: 403}[d.allows(token)]
			if got := s.call(d.line, d.body, as(token)...).status; got != want || got == 403 && s.state() != before {
				t.Errorf("%s as %s: got the status %d, want %d, and no change with a refusal", d.line, token, got, want)
			}
		}
	}
}
