package api_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/api"
)

const (
	opProgress = 4
	flagStream = 8
)

// stream opens a session with a ring of one page, and begins a call on it.
func (s *service) stream(verb string, size int) (link, []byte) {
	l := s.link()
	ring, _ := l.mapSlot(1, 1)
	l.send(frame{Op: opCall, Flags: flagStream, Slot: 1, Size: uint64(size)}.bytes("/v1/variables/w/"+verb, nil))
	return l, ring
}

// next reads a reply's header and text, and leaves any results.
func (l link) next() (op byte, size int, text string) {
	header := l.read(16)
	return header[0], int(header[8]) | int(header[9])<<8 | int(header[10])<<16, string(l.read(int(header[4])))
}

func TestWeightsPassThroughARingInStepsOfAnySize(t *testing.T) {
	const size, step = 150_000, 1000
	s, file := serveWeights(t, api.Config{}, size), fileOf(size, 1)
	file = file[:len(file)-10] + "0123456789"
	l, ring := s.stream("publish", len(file))
	for sent, room := 0, len(ring); sent < len(file); {
		if room == 0 {
			_, room, _ = l.next()
		}
		n := copy(ring[sent%len(ring):], file[sent:min(len(file), sent+min(room, step))])
		l.send(frame{Op: opProgress, Size: uint64(n)}.bytes("", nil))
		sent, room = sent+n, room-n
	}
	for op := byte(opProgress); op == opProgress; {
		op, _, _ = l.next()
	}
	s.holdsWeights(1, file)

	l, ring = s.stream("fetch", 0)
	timeline := s.call("GET /v1/variables/w", "").header.Get("Replayring-Timeline")
	if _, size, text := l.next(); size != len(file) || text != fmt.Sprintf(`{"timeline":%q,"version":1}`, timeline) {
		t.Fatalf("the reply is %s, for %d bytes", text, size)
	}
	var got []byte
	for len(got) < len(file) {
		_, n, _ := l.next()
		for range n {
			got = append(got, ring[len(got)%len(ring)])
		}
		l.send(frame{Op: opProgress, Size: uint64(n)}.bytes("", nil))
	}
	if string(got) != file {
		t.Error("the weights came back changed")
	}
}

func TestAStreamThatGoesWrongChangesNoWeights(t *testing.T) {
	s, file := serveWeights(t, api.Config{}, 3), fileOf(3, 1)
	for _, wrong := range []frame{{Op: opProgress}, {Op: opProgress, Size: 1 << 40}, {Op: opCall, Size: 1}} {
		l, ring := s.stream("publish", len(file))
		copy(ring, file)
		l.ask(wrong, "", nil, 400)
	}
	l, _ := s.stream("publish", len(file))
	l.must(l.conn.CloseWrite())
	l.receive(400)
	l, _ = s.stream("get", 0)
	l.receive(422)
	s.link().ask(frame{Op: opCall, Flags: flagStream, Slot: 1}, "/v1/variables/w/fetch", nil, 422)
	s.holdsWeights(0, fileOf(3, 0))
}

func TestStreamsThatStallHoldUpNoPublisherOfWeights(t *testing.T) {
	const size = 150_000
	s := serveWeights(t, api.Config{}, size)
	for version := range byte(6) {
		l, _ := s.stream("fetch", 0)
		l.next()
		s.call("POST /v1/variables/w/publish", fileOf(size, version)).has("_version", fmt.Sprint(version+1))
	}
	s.until("GET /v1/local", "sessions", "3")
}
