package api_test

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/replayring/replayring/api"
)

func TestWithNoTokenARefusedCallerGetsOnlyTheOpenRoutes(t *testing.T) {
	var asked atomic.Int64
	s := serve(t, api.Config{CheckCaller: func(net.Conn) error {
		asked.Add(1)
		return errors.New("the caller is a stranger")
	}}, floats)
	p := s.connect(head("GET /healthz") + head("GET /readyz"))
	p.reply().is(200)
	p.reply().is(200)
	for _, line := range []string{"GET /v1/tables", "DELETE /v1/tables/t", "POST /v1/tables/t/scan", "POST /v1/local", "POST /v1/session", "GET /metrics", "GET /v1/waiters"} {
		_, _ = io.WriteString(p, head(line))
		p.reply().refused(403, "forbidden", "a stranger", "--token", "--insecure")
	}
	if asked.Load() != 1 {
		t.Errorf("one connection was looked up %d times", asked.Load())
	}
	s.direct("GET /v1/tables", "").refused(403, "forbidden", "no connection")
}

func TestARefusedCallerGetsNoSessionEvenWithATicket(t *testing.T) {
	s := serve(t, api.Config{CheckCaller: func(conn net.Conn) error {
		if _, isSession := conn.(*net.UnixConn); isSession {
			return errors.New("the caller is a stranger")
		}
		return nil
	}}, floats)
	socket, ticket := s.invitation()
	l := dial(t, socket)
	_, _ = l.conn.Write(frame{Op: opHello}.bytes(ticket, nil)) // the server may have closed it already
	if n, err := l.conn.Read(make([]byte, 1)); n > 0 || err == nil {
		t.Error("the hello was answered")
	}
	s.call("GET /v1/local", "").has("sessions", "0")
}
