package api_test

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/tensor"
)

func TestASessionHasTheRightsOfItsToken(t *testing.T) {
	s := guardedService(t)
	links := map[string]link{}
	for _, token := range tokens {
		socket, ticket := s.invitation(as(token)...)
		links[token] = dial(t, socket)
		links[token].ask(frame{Op: opHello}, ticket, nil, 200)
	}
	decoder := tensor.Decoder{DTypeOf: func(string) (tensor.DType, error) { return tensor.Int64, nil }}
	for _, d := range runs {
		method, target, _ := strings.Cut(d.line, " ")
		if method == "GET" {
			target += "/get"
		}
		inputs, err := decoder.JSON([]byte(d.body))
		if err != nil {
			t.Fatal(err)
		}
		for token, l := range links {
			t.Log(target, token)
			l.ask(frame{Op: opCall}, target, bytes.Join(tensor.EncodeSafetensors(inputs), nil), map[bool]int{true: 200, false: 403}[d.allows(token)])
		}
	}
}

func TestSessionsAndTheirSlotsAreBounded(t *testing.T) {
	s := serve(t, api.Config{MaxSessions: 1}, queue)
	l := s.link()
	s.call("POST /v1/local", "").refused(507, "out_of_space", "--max-sessions")
	for slot := range uint8(4) {
		l.mapSlot(slot+1, 1)
	}
	l.ask(frame{Op: opMap, Slot: 5, Size: 1}, "", nil, 507)
	l.conn.Close()
	s.until("GET /v1/local", "sessions", "0")
	s.link().mapSlot(5, 1)
}

func TestASessionThatStallsIsEnded(t *testing.T) {
	const adds = "/v1/tables/t/append"
	s := serve(t, api.Config{MaxBody: 1 << 16, TransferTimeout: 200 * time.Millisecond}, queue)
	s.t.Cleanup(s.handler.Close)
	unread := bytes.Repeat(frame{Op: opCall}.bytes("/v1/tables/t/scan", nil), 20_000)
	for _, sent := range [][]byte{
		frame{Op: opCall, Text: 100}.bytes(adds, nil),
		frame{Op: opCall, Size: 100}.bytes(adds, nil),
		frame{Op: opCall, Size: 1 << 63}.bytes(adds, nil),
		unread,
	} {
		var invitation struct{ Socket, Ticket string }
		s.direct("POST /v1/local", "").into(&invitation)
		l := dial(t, invitation.Socket)
		l.ask(frame{Op: opHello}, invitation.Ticket, nil, 200)
		_, _ = l.conn.Write(sent) // the last fails, once the server gives up
	}
	eventually(t, "the sessions to end", func() bool { return s.direct("GET /v1/local", "").value("sessions") == "0" })
}

func TestWaitingSessionsLeaveRoomForTheLargestBody(t *testing.T) {
	const limit, width = 10_000, 6000
	s := serve(t, api.Config{MaxBody: limit}, strings.Replace(wideRows(1, width), "{", `{"sampler": {"kind": "fifo"}, `, 1))
	row := []byte(safetensors(rowOf(width, 1)))
	const adds = "/v1/tables/t/append?timeout=5m"
	s.link().ask(frame{Op: opCall}, adds, row, 200)
	for _, waiting := range []string{"1", "2", "3"} {
		s.link().send(frame{Op: opCall}.bytes(adds, row))
		s.until("GET /v1/tables/t", "waiting", waiting)
	}
	eventually(t, "the three to be seated", func() bool { return len(s.engine.Waiters()) == 3 })
	s.link().ask(frame{Op: opCall}, adds, row, 429)
	s.call("POST /v1/tables/t/sample?n=1", "{}"+strings.Repeat(" ", limit-2), "Accept", binary).is(200)
	s.until("GET /v1/tables/t", "appended", "2")
}
