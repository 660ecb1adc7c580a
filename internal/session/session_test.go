package session_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// These tests run sessions over net.Pipe. Those of api and gpu run them over a Unix socket, with shared buffers.

// service gives a session the rig's routes, with bodies of JSON.
type service struct {
	rig  *graphtest.Rig
	lent int
}

const maxBody = 64

func (s *service) Buffer(size uint64) ([]byte, func(), error) {
	if size > maxBody {
		return nil, nil, fault.TooLarge.Errorf("the body is too large")
	}
	s.lent++
	return make([]byte, size), func() { s.lent-- }, nil
}

func (s *service) Prepare(target string, body []byte) (*graph.Program, graph.Request, error) {
	return s.rig.Prepare(target, string(body))
}

func (s *service) Explain(_ string, refusal error) error { return refusal }

const (
	hello, mapBuffer, call = 1, 2, 3
	chained, sharedInputs  = 1, 2
)

type header struct {
	Kind, Flags, Buffer, BodyBuffer uint8
	Text                            uint32
	Size                            uint64
}

func frame(h header, text, body string) []byte {
	h.Text, h.Size = uint32(len(text)), max(h.Size, uint64(len(body)))
	data, _ := binary.Append(nil, binary.LittleEndian, h)
	return append(data, text+body...)
}

func route(verb, body string) []byte { return frame(header{Kind: call}, "table/q/"+verb, body) }

type client struct {
	*graphtest.Rig
	t      *testing.T
	conn   net.Conn
	ended  chan error
	layout struct{ Tensors []session.Place }
}

// connect serves the queue "q" to a client whose hello must say "sesame".
func connect(t *testing.T, transferTimeout time.Duration) *client {
	near, far := net.Pipe()
	c := &client{Rig: graphtest.New(t), t: t, conn: near, ended: make(chan error, 1)}
	c.Make("table/q", `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`)
	routes := &service{rig: c.Rig}
	s := session.New(session.NewNetConn(far, nil), "a pipe", session.Config{
		MaxText: 100, TransferTimeout: transferTimeout,
		Refuse:  func(err error) (int, []byte) { return 400, []byte(fault.CodeOf(err)) },
		Observe: func(string, time.Time, error) {},
	})
	go func() {
		defer close(c.ended)
		defer far.Close()
		err := s.Hello(func(text string) error {
			if text != "sesame" {
				return fault.Unauthorized
			}
			return nil
		})
		if err == nil {
			err = s.Serve(context.Background(), routes, session.NoBuffers{})
		}
		c.ended <- err
	}()
	t.Cleanup(func() {
		near.Close()
		for range c.ended {
			continue
		}
		if routes.lent != 0 {
			t.Errorf("%d bodies were not released", routes.lent)
		}
	})
	return c
}

func open(t *testing.T) *client {
	c := connect(t, time.Hour)
	c.exchange(frame(header{Kind: hello}, "sesame", ""), "")
	return c
}

// exchange sends requests in one write, and reads a reply for each of want: a refusal's code, or the results' x.
func (c *client) exchange(requests []byte, want ...string) {
	c.t.Helper()
	go func() { _, _ = c.conn.Write(requests) }() // a pipe has no buffer, and the session may end before it has read them all
	for i := range want {
		if got := c.receive(); got != want[i] {
			c.t.Fatalf("reply %d is %q, want %q", i, got, want[i])
		}
	}
}

func (c *client) receive() string {
	c.t.Helper()
	read := func(size int) []byte {
		data := elem.Make(size)
		_, err := io.ReadFull(c.conn, data)
		c.Check(err)
		return data
	}
	head := read(16)
	text := read(int(binary.LittleEndian.Uint32(head[4:])))
	if binary.LittleEndian.Uint16(head[2:]) != 200 {
		return string(text)
	}
	if len(text) > 0 {
		c.Check(json.Unmarshal(text, &c.layout))
	}
	results := read(int(binary.LittleEndian.Uint64(head[8:])))
	for _, p := range c.layout.Tensors {
		if p.Name == "x" {
			return fmt.Sprint(elem.View[int64](results[p.Offset:][:8*p.Shape[0]]))
		}
	}
	return ""
}

func (c *client) wantEnd(cause error) {
	c.t.Helper()
	if err := <-c.ended; !errors.Is(err, cause) {
		c.t.Errorf("the session ended with %v, want %v", err, cause)
	}
}

func (c *client) untilWaiting() {
	c.Until(func() bool { return c.Info("table/q").Numbers("waiting")[0] == 1 })
}

func TestPipelinedCallsAreAnsweredInOrder(t *testing.T) {
	c := open(t)
	c.exchange(slices.Concat(
		route("append", `{"x": [1, 2, 3, 4, 5]}`), route("sample?n=2", ""), route("sample?n=2", ""), route("sample?n=2", ""),
		route("append", string(make([]byte, maxBody+1))), route("sample?n=1", ""),
	), "", "[1 2]", "[3 4]", "not_ready", "too_large", "[5]")
	c.conn.Close()
	c.wantEnd(io.EOF)
}

func TestWithoutSharedBuffersEverythingTravelsOverTheConnection(t *testing.T) {
	open(t).exchange(slices.Concat(
		frame(header{Kind: mapBuffer, Buffer: 1, Size: 4096}, "", ""),
		frame(header{Kind: call, BodyBuffer: 1, Size: 8}, "table/q/append", ""),
		frame(header{Kind: call, Flags: sharedInputs, BodyBuffer: 1}, "table/q/append\n[]", ""),
		route("append", `{"x": [7]}`),
		frame(header{Kind: call, Buffer: 1}, "table/q/sample?n=1", ""),
	), "conflict", "invalid", "conflict", "", "[7]")
}

func TestAWaitingCallHoldsBackOnlyTheCallsAfterIt(t *testing.T) {
	c := open(t)
	c.exchange(slices.Concat(route("append", `{"x": [1]}`), route("sample?n=2&timeout=1h", "")), "")
	c.untilWaiting()
	_, err := c.conn.Write(route("sample?n=1", ""))
	c.Check(err)
	c.Do("table/q/append", `{"x": [2, 3]}`)
	if got := c.receive() + c.receive(); got != "[1 2][3]" {
		t.Errorf("got %s", got)
	}
}

func TestAHangUpWithdrawsAWaitingCall(t *testing.T) {
	c := open(t)
	c.exchange(route("sample?n=1&timeout=1h", ""))
	c.untilWaiting()
	c.conn.Close()
	c.wantEnd(io.ErrClosedPipe)
	c.Do("table/q/append", `{"x": [1]}`)
	c.Expect("table/q/scan", "", `{"x": [1]}`)
}

func TestNothingRunsAfterARequestThatEndsTheSession(t *testing.T) {
	for name, test := range map[string]struct {
		open    func(*testing.T) *client
		request []byte
		code    fault.Code
	}{
		"a wrong hello":          {unopened, frame(header{Kind: hello}, "barley", ""), fault.Unauthorized},
		"a call before a hello":  {unopened, frame(header{Kind: call}, "sesame", ""), fault.Unauthorized},
		"an unknown kind":        {open, frame(header{Kind: 9}, "", ""), fault.Malformed},
		"a text over the limit":  {open, route(string(make([]byte, 100)), ""), fault.TooLarge},
		"a refused chained call": {open, frame(header{Kind: call, Flags: chained}, "table/q/sample?n=1", ""), fault.NotReady},
	} {
		t.Run(name, func(t *testing.T) {
			c := test.open(t)
			c.exchange(append(test.request, route("append", `{"x": [1]}`)...), string(test.code))
			c.wantEnd(test.code)
			c.Match(c.Info("table/q"), `{"appended": 0}`)
		})
	}
}

func unopened(t *testing.T) *client { return connect(t, time.Hour) }

func TestAClientThatStallsIsDropped(t *testing.T) {
	c := connect(t, time.Millisecond)
	c.exchange(frame(header{Kind: hello}, "sesame", "")) // it never reads the reply
	c.wantEnd(os.ErrDeadlineExceeded)
}
