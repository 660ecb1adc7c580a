package api_test

import (
	"bytes"
	wire "encoding/binary"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

const (
	opHello = iota + 1
	opMap
	opCall

	integers = `{"capacity": 64, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "prioritized"}}`
)

type frame struct {
	Op, Flags, Slot, BodySlot uint8
	Text                      uint32
	Size                      uint64
}

func (f frame) bytes(text string, body []byte) []byte {
	f.Text, f.Size = max(f.Text, uint32(len(text))), max(f.Size, uint64(len(body)))
	header, _ := wire.Append(nil, wire.LittleEndian, f)
	return slices.Concat(header, []byte(text), body)
}

func xs(values ...int64) []byte {
	x := tensor.Tensor{Name: "x", DType: tensor.Int64, Shape: []int{len(values)}, Data: elem.Bytes(values)}
	return bytes.Join(tensor.EncodeSafetensors([]tensor.Tensor{x}), nil)
}

const protocol = "replayring-session"

// upgrading returns the request for a session. The headers are pairs of name and value.
func upgrading(headers ...string) string {
	request := "POST /v1/session HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: " + protocol + "\r\n"
	for pair := range slices.Chunk(headers, 2) {
		request += pair[0] + ": " + pair[1] + "\r\n"
	}
	return request + "\r\n"
}

// session opens one. Its hello comes in the same packet as the upgrade.
func (s *service) session(headers ...string) peer {
	s.t.Helper()
	s.t.Cleanup(s.handler.Close)
	p := s.connect(upgrading(headers...) + string(frame{Op: opHello}.bytes(protocol, nil)))
	p.reply().is(101).hasHeader("Upgrade", protocol)
	p.answer().is(200)
	return p
}

func (p peer) request(target string, body []byte) {
	_, _ = p.Write(frame{Op: opCall}.bytes(target, body)) // a failure shows in what is read
}

// answer reads a session's reply, whose text becomes the body.
func (p peer) answer() reply {
	p.t.Helper()
	var header struct {
		Op, Slot uint8
		Status   uint16
		Text     uint32
		Size     uint64
	}
	if err := wire.Read(p.in, wire.LittleEndian, &header); err != nil {
		p.t.Fatal(err)
	}
	rest := make([]byte, uint64(header.Text)+header.Size)
	if _, err := io.ReadFull(p.in, rest); err != nil {
		p.t.Fatal(err)
	}
	r := reply{p.t, int(header.Status), map[string][]string{}, string(rest[:header.Text])}
	if r.status != 200 {
		r.header.Set("Content-Type", "application/problem+json")
	}
	return r
}

func (p peer) ask(target string, body []byte) reply {
	p.t.Helper()
	p.request(target, body)
	return p.answer()
}

func (s *service) untilWaiting(n int) {
	s.t.Helper()
	eventually(s.t, "the waiters", func() bool { return len(s.engine.Waiters()) == n })
}

func TestAnUpgradedConnectionRunsPipelinedCallsAndCountsThem(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	p := s.session()
	p.request("/v1/tables/t/append", xs(1, 2, 3))
	p.request("/v1/tables/t/sample?n=2", nil)
	p.request("/v1/tables/t/sample?n=2", nil)
	p.answer().is(200)
	p.answer().is(200)
	p.answer().refused(429, "not_ready")
	_, _ = p.Write(frame{Op: opMap, Slot: 1, Size: 4096}.bytes("", nil))
	p.answer().refused(409, "conflict", "shares no memory")
	p.ask("/v1/tables/t", nil).refused(404, "not_found")
	s.call("POST /v1/tables/t/scan", "").has("x", "[3]")
	s.reaches(map[string]float64{requests("session", "/v1/tables/{name}/append", "ok"): 1})
}

func TestAnUpgradedConnectionKeepsItsTokensRights(t *testing.T) {
	s := guardedService(t)
	s.connect(upgrading()).reply().refused(401, "unauthorized")
	p := s.session(as(tokens[0])...)
	for _, verb := range []string{"append", "scan", "clear"} {
		var body []byte
		if verb == "append" {
			body = xs(1)
		}
		want := s.call("POST /v1/tables/u/"+verb, string(body), append(as(tokens[0]), "Content-Type", binary)...)
		p.ask("/v1/tables/u/"+verb, body).is(want.status)
	}
	p.ask("/v1/tables/u/clear", nil).refused(403, "forbidden")
}

func TestAnUpgradeIsRefusedThroughAProxyOrWithoutItsHeader(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/session", "").refused(422, "invalid", "Upgrade")
	s.connect(upgrading("Origin", "https://example.com")).reply().refused(403, "forbidden")
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "Via", "X-Real-Ip"} {
		p := s.connect(upgrading(name, "x"))
		p.reply().refused(403, "forbidden", name, "--proxied-sessions")
		_, _ = io.WriteString(p, head("GET /v1/tables"))
		p.reply().is(200)
	}
	serve(t, api.Config{ProxiedSessions: true}, queue).session("Via", "x").ask("/v1/tables/t/append", xs(1)).is(200)

	p := s.connect(upgrading() + string(frame{Op: opCall}.bytes("/v1/tables/t/append", xs(1))))
	p.reply().is(101)
	p.answer().refused(400, "malformed", "hello")
	p.dropped()
	s.call("GET /v1/tables/t", "").has("size", "0")
}

func TestASessionIsRefusedALargeBodyBeforeItIsSent(t *testing.T) {
	p := serve(t, api.Config{MaxBody: 1000}, queue).session()
	_, _ = p.Write(frame{Op: opCall, Size: 1001}.bytes("/v1/tables/t/append", nil))
	p.answer().refused(413, "too_large", "--max-body")
	_, _ = p.Write(make([]byte, 1001))
	p.ask("/v1/tables/t/append", xs(1)).is(200)
}

func TestSilentSessionsAreDropped(t *testing.T) {
	const brief = 100 * time.Millisecond
	hello := string(frame{Op: opHello}.bytes(protocol, nil))
	serve(t, api.Config{IdleTimeout: brief}, queue).connect(upgrading() + hello).dropped()
	call := frame{Op: opCall}.bytes("/v1/tables/t/append", xs(1))
	serve(t, api.Config{TransferTimeout: brief}, queue).connect(upgrading() + hello + string(call[:len(call)-1])).dropped()
}

func TestSessionsCountAsConnections(t *testing.T) {
	s := serve(t, api.Config{MaxConnections: 8}, queue)
	const waits = "/v1/tables/t/sample?n=1&timeout=5m"
	var waiters []peer
	for range 7 {
		waiters = append(waiters, s.session())
		waiters[len(waiters)-1].request(waits, nil)
		s.untilWaiting(len(waiters))
	}
	last := s.session()
	last.ask(waits, nil).refused(429, "not_ready", "cannot wait", "--max-connections")
	last.dropped()

	waiters[0].Close() // withdraws its call, which must take no row
	s.untilWaiting(6)
	s.direct("POST /v1/tables/t/append", `{"x": [1, 2, 3, 4, 5, 6, 7]}`).is(200)
	for _, p := range waiters[1:] {
		p.answer().is(200)
	}
	s.direct("GET /v1/tables/t", "").has("size", "1")
}

func TestAnIdleSessionMakesWayForANewConnection(t *testing.T) {
	s := serve(t, api.Config{MaxConnections: 1}, queue)
	p := s.session()
	eventually(t, "a new connection to be served", func() bool { return s.connect(head("GET /v1/tables")).reply().status == 200 })
	p.dropped()
}

func TestClosingEndsUpgradedSessions(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	idle, waiting := s.session(), s.session()
	waiting.request("/v1/tables/t/sample?n=1&timeout=5m", nil)
	s.untilWaiting(1)
	s.engine.Drain()
	waiting.answer().refused(503, "unavailable")
	s.handler.Close()
	idle.dropped()
	waiting.dropped()
	if r := s.connect(upgrading()).reply(); r.status != 503 || !strings.Contains(r.body, "unavailable") {
		t.Errorf("a closed server answered an upgrade with %d %s", r.status, r.body)
	}
}
