//go:build cuda

package gpu_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/local"
	"github.com/replayring/replayring/internal/session"
)

// service gives a session the station's routes, with JSON for bodies.
type service struct{ *station }

func (service) Buffer(size uint64) ([]byte, func(), error) { return make([]byte, size), func() {}, nil }

func (s service) Prepare(target string, body []byte) (*graph.Program, graph.Request, error) {
	return s.Rig.Prepare(target, string(body))
}

func (service) Explain(_ string, refusal error) error { return refusal }

// sessionClient is a client of the shared-memory protocol that maps nothing itself.
type sessionClient struct {
	t    *testing.T
	conn net.Conn
}

const (
	opHello = iota + 1
	opMap
	opCall
)

func message(op, flags, slot byte, text string, size int) []byte {
	header := binary.LittleEndian.AppendUint32([]byte{op, flags, slot, 0}, uint32(len(text)))
	return append(binary.LittleEndian.AppendUint64(header, uint64(size)), text...)
}

// draws returns requests for samples into the slots from 1 on.
func draws(count int, params ...string) (requests []byte) {
	for i := range count {
		requests = append(requests, message(opCall, 0, byte(1+i), "table/t/sample?n=32"+strings.Join(params, ""), 0)...)
	}
	return requests
}

// connect opens a session with some slots on the GPU.
func (s *station) connect(slots int) sessionClient {
	server := local.New(local.Config{
		Logger: slog.New(slog.DiscardHandler), MaxBytes: 1 << 30, MaxSessions: 8, Descriptors: func() int { return 1 << 10 },
		Session: session.Config{
			MaxText: 1 << 10, TransferTimeout: time.Hour,
			Refuse: func(err error) (int, []byte) { return 400, []byte(err.Error()) }, Observe: func(string, time.Time, error) {},
		},
	})
	s.t.Cleanup(server.Close)
	invitation, err := server.Invite(service{s})
	must(s.t, err)
	conn, err := net.Dial("unix", invitation.Socket)
	must(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	uuid, _, err := s.gpu.(device.Sharer).Sharing()
	must(s.t, err)
	c := sessionClient{s.t, conn}
	c.ask(message(opHello, 0, 0, invitation.Ticket, 0), 200)
	for slot := range slots {
		c.ask(message(opMap, 0, byte(1+slot), uuid+" table/t/sample", 1<<20), 200)
	}
	return c
}

// ask sends requests in one write, and reads a reply with each status. It returns their slots and the last one's text.
func (c sessionClient) ask(requests []byte, statuses ...int) (slots []byte, text string) {
	c.t.Helper()
	_, err := c.conn.Write(requests)
	must(c.t, err)
	for _, want := range statuses {
		header := c.read(16)
		slots, text = append(slots, header[1]), string(c.read(int(binary.LittleEndian.Uint32(header[4:]))))
		if status := int(binary.LittleEndian.Uint16(header[2:])); status != want {
			c.t.Fatalf("got the status %d, want %d: %s", status, want, text)
		}
		if header[0] == opCall && header[1] == 0 {
			c.read(int(binary.LittleEndian.Uint64(header[8:])))
		}
	}
	return slots, text
}

func (c sessionClient) read(size int) []byte {
	c.t.Helper()
	data := make([]byte, size)
	_, err := io.ReadFull(c.conn, data)
	must(c.t, err)
	return data
}

func TestASessionsQueuedDrawsShareOneWait(t *testing.T) {
	for name, kind := range map[string]struct {
		keys, params string
		launches     int
	}{"uniform": {"", "", 1}, "n-step": {episodes, "&n_step=3", 2}, "prioritized": {prioritized, "", 1}} {
		for _, count := range []int{1, 4, 20} {
			t.Run(fmt.Sprint(count, " ", name), func(t *testing.T) {
				c := newStation(t, kind.keys, false).connect(count)
				var slots []byte
				got, _, _ := measure(func() { slots, _ = c.ask(draws(count, kind.params), slices.Repeat([]int{200}, count)...) })
				if got != (cost{count, count * kind.launches, 0, 1}) || !slices.IsSorted(slots) || slots[0] != 1 {
					t.Errorf("the cost is %+v, and the replies name the slots %v", got, slots)
				}
			})
		}
	}
}

func TestQueuedDrawsNeedNoMoreRoomOnTheCardThanOne(t *testing.T) {
	s := newStation(t, "", false)
	c := s.connect(4)
	room, err := s.gpu.Reserve(1 << 20)
	must(t, err)
	for size := 1 << 40; size >= room.Size; {
		if span, err := s.gpu.Reserve(size); err == nil {
			t.Cleanup(func() { s.gpu.Free(span) })
		} else {
			size /= 2
		}
	}
	s.gpu.Free(room)
	c.ask(draws(4), 200, 200, 200, 200)
}

func TestNothingThatFollowsADrawOvertakesOrDelaysItsReply(t *testing.T) {
	for name, c := range map[string]struct {
		next     []byte
		statuses []int
	}{
		"a refusal":           {message(opCall, 0, 0, "table/t/sample?n=-1", 0), []int{400}},
		"freeing its slot":    {message(opMap, 0, 2, "", 0), []int{200}},
		"a call on the host":  {message(opCall, 0, 0, "table/empty/scan", 0), []int{200}},
		"a call that waits":   {message(opCall, 0, 0, "table/empty/sample?n=1&timeout=1h", 0), nil},
		"half of a request":   {draws(1)[:20], nil},
		"a body yet to come":  {message(opCall, 0, 0, "table/t/get", 100), nil},
		"a malformed request": {message(9, 0, 0, "", 0), []int{400}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStation(t, "", false)
			s.Make("table/empty", `{"capacity": 1, "fields": {"x": {"dtype": "int8"}}, "device": "cpu"}`)
			if slots, _ := s.connect(2).ask(append(draws(2), c.next...), append([]int{200, 200}, c.statuses...)...); slots[0] != 1 || slots[1] != 2 {
				t.Errorf("the replies name the slots %v", slots)
			}
			must(t, s.gpu.Err())
		})
	}
}

func TestTheLayoutSaysWhetherIDsCameToTheHost(t *testing.T) {
	const idsOnHost = 4
	c := newStation(t, "", false).connect(2)
	c.ask(message(opMap, 0, 1+128, "", 4096), 200)
	for _, call := range []struct {
		flags, slot byte
		n           int
		want        bool
	}{{idsOnHost, 1, 512, true}, {0, 1, 512, false}, {idsOnHost, 1, 513, false}, {idsOnHost, 2, 8, false}} {
		_, layout := c.ask(message(opCall, call.flags, call.slot, fmt.Sprint("table/t/sample?n=", call.n), 0), 200)
		if layout == "" || strings.Contains(layout, `"ids_on_host":true`) != call.want {
			t.Errorf("%+v gave the layout %q", call, layout)
		}
	}
}
