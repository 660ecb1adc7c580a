package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync"

	"github.com/replayring/replayring/tensor"
)

const (
	sessionProtocol       = "replayring-session"
	helloFrame, callFrame = 1, 3
)

// gateway lets the Go client, which speaks only HTTP, send its tensors in sessions. When a session breaks, so does the client's connection.
type gateway struct {
	target string
	others *httputil.ReverseProxy

	mu   sync.Mutex
	idle []*session
}

func newGateway(target string) *httptest.Server {
	g := &gateway{target: target, others: httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: target})}
	g.others.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	g.others.ErrorLog = log.New(io.Discard, "", 0)
	return httptest.NewServer(g)
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/x-safetensors" {
		g.others.ServeHTTP(w, r)
	} else if g.forward(w, r) != nil {
		panic(http.ErrAbortHandler)
	}
}

func (g *gateway) forward(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	s, err := g.take()
	if err != nil {
		return err
	}
	defer context.AfterFunc(r.Context(), func() { s.Close() })()
	status, text, results, err := s.exchange(callFrame, r.URL.RequestURI(), body)
	if err != nil {
		return errors.Join(err, s.Close())
	}
	defer g.keep(s)
	if status != http.StatusOK {
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(status)
		_, err = w.Write(text)
		return err
	}
	if len(text) > 0 {
		s.layout = layout{}
		if err := json.Unmarshal(text, &s.layout); err != nil {
			return err
		}
	}
	w.Header().Set("Replayring-Epoch", s.layout.Epoch)
	w.Header().Set("Replayring-Timeline", s.layout.Timeline)
	_, err = w.Write(slices.Concat(tensor.EncodeSafetensors(s.layout.tensors(results))...))
	return err
}

func (g *gateway) keep(s *session) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.idle = append(g.idle, s)
}

// take returns an idle session, which may have broken since, or else a new one.
func (g *gateway) take() (s *session, err error) {
	g.mu.Lock()
	if last := len(g.idle) - 1; last >= 0 {
		s, g.idle = g.idle[last], g.idle[:last]
	}
	g.mu.Unlock()
	if s != nil {
		return s, nil
	}
	conn, err := net.Dial("tcp", g.target)
	if err != nil {
		return nil, err
	}
	s = &session{Conn: conn, in: bufio.NewReader(conn)}
	if err := s.upgrade(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

type session struct {
	net.Conn
	in     *bufio.Reader
	layout layout
}

func (s *session) upgrade() error {
	_, _ = io.WriteString(s, "POST /v1/session HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: "+sessionProtocol+"\r\n\r\n")
	response, err := http.ReadResponse(s.in, nil) // which shows a failed write too
	if err != nil {
		return err
	}
	if response.Body.Close(); response.StatusCode != http.StatusSwitchingProtocols {
		return errors.New(response.Status)
	}
	_, _, _, err = s.exchange(helloFrame, sessionProtocol, nil)
	return err
}

func (s *session) exchange(kind uint8, target string, body []byte) (status int, text, results []byte, err error) {
	header := struct {
		Kind, _ uint8
		Status  uint16
		Text    uint32
		Size    uint64
	}{Kind: kind, Text: uint32(len(target)), Size: uint64(len(body))}
	var request bytes.Buffer
	_ = binary.Write(&request, binary.LittleEndian, header) // it has a fixed size
	_, _ = s.Write(slices.Concat(request.Bytes(), []byte(target), body))
	if err := binary.Read(s.in, binary.LittleEndian, &header); err != nil {
		return 0, nil, nil, err
	}
	rest := make([]byte, uint64(header.Text)+header.Size)
	_, err = io.ReadFull(s.in, rest)
	return int(header.Status), rest[:header.Text], rest[header.Text:], err
}

type layout struct {
	Epoch, Timeline string
	Tensors         []struct {
		Name   string
		DType  tensor.DType
		Shape  []int
		Offset int
	}
}

func (l layout) tensors(results []byte) (all []tensor.Tensor) {
	for _, t := range l.Tensors {
		size := t.DType.Size()
		for _, length := range t.Shape {
			size *= length
		}
		all = append(all, tensor.Tensor{Name: t.Name, DType: t.DType, Shape: t.Shape, Data: results[t.Offset:][:size]})
	}
	return all
}
