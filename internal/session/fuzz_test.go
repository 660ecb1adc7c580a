package session_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// script is a client that sends fixed bytes, at most step at a time, and then hangs up.
type script struct {
	input, output []byte
	step          int
}

func (s *script) Receive(p []byte, _ time.Time) (int, error) {
	if len(s.input) == 0 {
		return 0, io.EOF
	}
	n := copy(p[:min(len(p), s.step)], s.input)
	s.input = s.input[n:]
	return n, nil
}

func (s *script) Send(parts [][]byte, _ time.Duration) error {
	s.output = append(s.output, slices.Concat(parts...)...)
	return nil
}

func (s *script) WatchHangUp() (context.Context, func()) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx, cancel
}

func (s *script) Interrupt() {}

// echo has one route, which appends the first byte of any body. So only the framing can go wrong.
type echo struct{ service }

func (e *echo) Prepare(target string, body []byte) (*graph.Program, graph.Request, error) {
	if target != "append" || len(body) == 0 {
		return nil, graph.Request{}, fault.NotFound
	}
	return e.rig.Prepare("table/t/append", fmt.Sprintf(`{"x": %d}`, body[0]))
}

// play serves the input, and returns the kind and the status of each reply.
func play(t *testing.T, input []byte, step int) (replies [][2]int) {
	routes := &echo{service{rig: graphtest.New(t)}}
	routes.rig.Make("table/t", `{"capacity": 8, "fields": {"x": {"dtype": "uint8"}}}`)
	client := &script{input: input, step: step}
	s := session.New(client, "a script", session.Config{
		MaxText: 100, TransferTimeout: time.Hour,
		Refuse: func(err error) (int, []byte) {
			fuzztest.Refused(t, err)
			return 400, []byte(fault.CodeOf(err))
		},
		Observe: func(string, time.Time, error) {},
	})
	fuzztest.Within(t, 1<<20+1000*len(input), func() {
		if s.Hello(func(string) error { return nil }) == nil && s.Serve(context.Background(), routes, session.NoBuffers{}) == nil {
			t.Error("the session ended with no cause")
		}
	})
	if routes.lent != 0 {
		t.Errorf("%d bodies were not released", routes.lent)
	}
	for rest := client.output; len(rest) > 0; { // slicing panics on a reply that is not whole
		replies = append(replies, [2]int{int(rest[0]), int(binary.LittleEndian.Uint16(rest[2:]))})
		rest = rest[16+uint64(binary.LittleEndian.Uint32(rest[4:]))+binary.LittleEndian.Uint64(rest[8:16:len(rest)]):]
	}
	return replies
}

// FuzzFrames checks that no input costs memory or a whole reply, and that the replies do not depend on how it is split into packets.
func FuzzFrames(f *testing.F) {
	greeting := frame(header{Kind: hello}, "sesame", "")
	for _, requests := range [][][]byte{
		{frame(header{Kind: call}, "append", "1"), frame(header{Kind: call, Flags: chained}, "other", "1"), frame(header{Kind: call}, "append", "2")},
		{frame(header{Kind: mapBuffer, Buffer: 1, Size: 1 << 40}, "", ""), frame(header{Kind: call, Buffer: 1, BodyBuffer: 2, Size: 3}, "append", "")},
		{frame(header{Kind: call, Flags: sharedInputs, BodyBuffer: 1}, "append\n[]", "1"), frame(header{Kind: 9}, "", "")},
		{frame(header{Kind: call}, "append", string(make([]byte, maxBody+1))), frame(header{Kind: call, Size: 1 << 63}, "append", "1")},
		{bytes.Repeat([]byte{0xff}, 20)},
	} {
		f.Add(slices.Concat(greeting, slices.Concat(requests...)), uint8(0))
	}
	f.Fuzz(func(t *testing.T, input []byte, step uint8) {
		whole, split := play(t, input, len(input)), play(t, input, 1+int(step))
		if !slices.Equal(whole, split) || len(whole) > len(input)/16 {
			t.Errorf("%d bytes got the replies %v, and %v when they came %d at a time", len(input), whole, split, 1+int(step))
		}
	})
}
