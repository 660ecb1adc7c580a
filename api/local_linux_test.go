package api_test

import (
	"bytes"
	wire "encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// link is a client of the shared-memory protocol.
type link struct {
	t    *testing.T
	conn *net.UnixConn
}

type answer struct {
	slot, status, size, fd int
	text                   string
	data                   []byte
}

func (s *service) invitation(headers ...string) (socket, ticket string) {
	s.t.Cleanup(s.handler.Close)
	r := s.call("POST /v1/local", "", headers...).is(200)
	return strings.Trim(r.value("socket"), `"`), strings.Trim(r.value("ticket"), `"`)
}

func dial(t *testing.T, socket string) link {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return link{t, conn}
}

func (s *service) link() link {
	socket, ticket := s.invitation()
	l := dial(s.t, socket)
	l.ask(frame{Op: opHello}, ticket, nil, 200)
	return l
}

func (l link) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l link) send(message []byte) {
	l.t.Helper()
	_, err := l.conn.Write(message)
	l.must(err)
}

func (l link) ask(f frame, text string, body []byte, status int) answer {
	l.t.Helper()
	l.send(f.bytes(text, body))
	return l.receive(status)
}

func (l link) receive(status int) answer {
	l.t.Helper()
	header, control := make([]byte, 16), make([]byte, 64)
	_, controlled, _, _, err := l.conn.ReadMsgUnix(header, control)
	l.must(err)
	a := answer{slot: int(header[1]), status: int(wire.LittleEndian.Uint16(header[2:])), size: int(wire.LittleEndian.Uint64(header[8:]))}
	a.text = string(l.read(int(wire.LittleEndian.Uint32(header[4:]))))
	if header[0] == opCall && a.slot == 0 {
		a.data = l.read(a.size)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:controlled]); len(messages) > 0 {
		fds, err := unix.ParseUnixRights(&messages[0])
		l.must(err)
		a.fd = fds[0]
		l.t.Cleanup(func() { unix.Close(a.fd) })
	}
	if a.status != status {
		l.t.Fatalf("got the status %d, want %d: %s", a.status, status, a.text)
	}
	return a
}

func (l link) read(size int) []byte {
	l.t.Helper()
	data := elem.Make(size)
	_, err := io.ReadFull(l.conn, data)
	l.must(err)
	return data
}

func (l link) ends() {
	l.t.Helper()
	if n, err := l.conn.Read(make([]byte, 1)); n > 0 || err == nil {
		l.t.Fatal("the session goes on")
	}
}

func (l link) mapSlot(slot uint8, size uint64) (memory []byte, fd int) {
	l.t.Helper()
	a := l.ask(frame{Op: opMap, Slot: slot, Size: size}, "", nil, 200)
	memory, err := unix.Mmap(a.fd, 0, a.size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	l.must(err)
	l.t.Cleanup(func() { l.must(unix.Munmap(memory)) })
	return memory, a.fd
}

// column finds a vector of int64 by a reply's layout.
func (l link) column(layout, name string, memory []byte) []int64 {
	l.t.Helper()
	var parsed struct {
		Tensors []struct {
			Name   string
			Shape  []int
			Offset int
		}
	}
	l.must(json.Unmarshal([]byte(layout), &parsed))
	for _, t := range parsed.Tensors {
		if t.Name == name {
			return slices.Clone(elem.View[int64](memory[t.Offset:][:8*t.Shape[0]]))
		}
	}
	l.t.Fatalf("no %q in %s", name, layout)
	return nil
}

func (s *service) until(line, name, want string) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); s.call(line, "").value(name) != want; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("%s of %s never became %s", name, line, want)
		}
	}
}

func TestATicketNeedsAccessAndOpensOneSession(t *testing.T) {
	s := serve(t, api.Config{Token: "secret"}, queue)
	s.call("POST /v1/local", "").refused(401, "unauthorized")
	socket, ticket := s.invitation("Authorization", "Bearer secret")
	for _, first := range []frame{{Op: opHello}, {Op: opMap, Slot: 1, Size: 64}} {
		l := dial(t, socket)
		l.ask(first, "", nil, 401)
		l.ends()
	}
	dial(t, socket).ask(frame{Op: opHello}, ticket, nil, 200)
	dial(t, socket).ask(frame{Op: opHello}, ticket, nil, 401)
}

func TestASlotCannotBeResized(t *testing.T) {
	_, fd := serve(t, api.Config{}, queue).link().mapSlot(1, 1<<16)
	for _, size := range []int64{0, 1 << 20} {
		if err := unix.Ftruncate(fd, size); !errors.Is(err, unix.EPERM) {
			t.Errorf("resizing to %d gave %v, want EPERM", size, err)
		}
	}
}

func TestSharedMemoryIsBoundedAndComesBack(t *testing.T) {
	s := serve(t, api.Config{MaxShared: 1 << 20}, queue)
	first, second := s.link(), s.link()
	first.mapSlot(1, 1<<20)
	first.mapSlot(1, 1<<20-1)
	s.call("GET /v1/local", "").has("sessions", "2", "slots", "1", "bytes", "1048576")
	for _, size := range []uint64{1, math.MaxUint64} {
		second.ask(frame{Op: opMap, Slot: 1, Size: size}, "", nil, 507)
	}
	first.conn.Close()
	s.until("GET /v1/local", "bytes", "0")
	second.mapSlot(1, 1<<20)
}

func TestResultsAreTheSameInASlotAndInline(t *testing.T) {
	s := serve(t, api.Config{}, integers)
	s.call("POST /v1/tables/t/append", `{"x": [0, 1, 2, 3, 4, 5, 6]}`).is(200)
	l := s.link()
	l.mapSlot(1, 1)
	large, _ := l.mapSlot(2, 1<<20)
	const target = "/v1/tables/t/sample?n=5000&seed=1"
	inline := l.ask(frame{Op: opCall, Slot: 1}, target, nil, 200)
	placed := l.ask(frame{Op: opCall, Slot: 2}, target, nil, 200)
	if inline.slot != 0 || placed.slot != 2 || placed.text != "" || !bytes.Equal(inline.data, large[:placed.size]) {
		t.Errorf("got the slots %d and %d and the layout %q, or different bytes", inline.slot, placed.slot, placed.text)
	}
	if x := l.column(inline.text, "x", large); !slices.Equal(x, l.column(inline.text, "_id", large)) || slices.Max(x) != 6 {
		t.Errorf("the rows are not those of their ids: %v", x[:20])
	}
}

func TestABodyIsCopiedBeforeItsRequestWaits(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/tables/t/append", `{"x": [1, 2, 3, 4, 5, 6, 7, 8]}`).is(200)
	l := s.link()
	memory, _ := l.mapSlot(1, 4096)
	size := copy(memory, xs(42))
	l.send(frame{Op: opCall, BodySlot: 1, Size: uint64(size)}.bytes("/v1/tables/t/append?timeout=5m", nil))
	s.until("GET /v1/tables/t", "waiting", "1")
	clear(memory)
	s.call("POST /v1/tables/t/sample?n=8", "").is(200)
	l.receive(200)
	s.call("POST /v1/tables/t/scan", "").has("x", "[42]")
}

func TestABodyLikeTheLastIsStillConvertedAndChecked(t *testing.T) {
	for _, c := range []struct {
		field      string
		sent       tensor.DType
		good, next byte
		status     int
		want       string
	}{
		{"uint8", tensor.Uint8, 1, 200, 200, "[1,200]"},
		{"int8", tensor.Uint8, 1, 200, 422, "[1]"},
		{"bool", tensor.Bool, 1, 2, 422, "[true]"},
	} {
		s := serve(t, api.Config{}, `{"capacity": 8, "fields": {"x": {"dtype": "`+c.field+`"}}}`)
		l := s.link()
		body := bytes.Join(tensor.EncodeSafetensors([]tensor.Tensor{{Name: "x", DType: c.sent, Shape: []int{1}, Data: []byte{c.good}}}), nil)
		l.ask(frame{Op: opCall}, "/v1/tables/t/append", body, 200)
		body[len(body)-1] = c.next
		l.ask(frame{Op: opCall}, "/v1/tables/t/append", body, c.status)
		l.ask(frame{Op: opCall}, "/v1/tables/t/append", append(body, 0), 400)
		s.call("POST /v1/tables/t/scan", "").has("x", c.want)
	}
}

func TestAKeptReplyIsNotReadFromTheSlot(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	s.call("POST /v1/tables/t/append", `{"x": [1, 2, 3]}`).is(200)
	l, layout := s.link(), ""
	memory, _ := l.mapSlot(1, 4096)
	for range 2 {
		layout += l.ask(frame{Op: opCall, Slot: 1}, "/v1/tables/t/sample?n=2&writer=w&seq=0", nil, 200).text
		if x := l.column(layout, "x", memory); !slices.Equal(x, []int64{1, 2}) {
			t.Errorf("got %v, want [1 2]", x)
		}
		clear(memory)
	}
}

func TestAWaitingCallTakesNothingOnceItsClientHasGone(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	l := s.link()
	waits := frame{Op: opCall}.bytes("/v1/tables/t/sample?n=1&timeout=5m", nil)
	l.send(slices.Concat(waits, waits))
	s.until("GET /v1/tables/t", "waiting", "1")
	l.conn.Close()
	s.call("POST /v1/tables/t/append", `{"x": [1, 2]}`).is(200)
	s.until("GET /v1/local", "sessions", "0")
	s.call("POST /v1/tables/t/scan", "").has("x", "[1,2]")
}

func TestABadCallIsRefusedAndTheSessionGoesOn(t *testing.T) {
	s := serve(t, api.Config{MaxBody: 1 << 16}, queue)
	l := s.link()
	l.mapSlot(1, 1)
	const adds = "/v1/tables/t/append"
	l.ask(frame{Op: opCall}, "/v1/snapshot", nil, 404)
	l.ask(frame{Op: opCall}, "/v1/tables/t/shuffle", nil, 404)
	l.ask(frame{Op: opCall}, adds+"?colour=red", xs(1), 422)
	l.ask(frame{Op: opCall}, adds, xs(1)[:20], 400)
	l.ask(frame{Op: opCall}, adds, make([]byte, 1<<20), 413)
	l.ask(frame{Op: opCall, BodySlot: 1, Size: math.MaxUint64}, adds, nil, 413)
	l.ask(frame{Op: opCall, BodySlot: 2, Size: 8}, adds, nil, 422)
	l.ask(frame{Op: opMap, Size: 8}, "", nil, 422)
	l.ask(frame{Op: opCall}, adds, xs(7), 200)
	s.call("POST /v1/tables/t/scan", "").has("x", "[7]")
}

func TestNothingRunsAfterABrokenFrameOrARefusedChainedCall(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	for status, f := range map[int]frame{400: {Op: 9}, 413: {Op: opCall, Text: 1 << 30}, 429: {Op: opCall, Flags: 1}} {
		l := s.link()
		l.send(append(f.bytes("/v1/tables/t/sample?n=1", nil), frame{Op: opCall}.bytes("/v1/tables/t/append", xs(1))...))
		l.receive(status)
		l.ends()
	}
	s.call("GET /v1/tables/t", "").has("appended", "0")
}

func TestCloseEndsIdleAndWaitingSessions(t *testing.T) {
	s := serve(t, api.Config{}, queue)
	idle, waiting := s.link(), s.link()
	idle.mapSlot(1, 1)
	waiting.send(frame{Op: opCall}.bytes("/v1/tables/t/sample?n=1&timeout=5m", nil))
	s.until("GET /v1/tables/t", "waiting", "1")
	s.handler.Close()
	waiting.receive(503)
	idle.ends()
	s.call("GET /v1/local", "").has("sessions", "0", "bytes", "0")
	s.call("POST /v1/local", "").refused(503, "unavailable")
}
