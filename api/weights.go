package api

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// The routes of weights stream a safetensors file straight to or from a variable's own memory, so --max-body does not apply.

func (h *Handler) addWeightsRoutes() {
	h.mux.Get("/v1/variables/{name}/layout", h.granted(h.layout))
	h.mux.Get("/v1/variables/{name}/"+graph.Fetch, h.granted(h.fetch))
	h.mux.Post("/v1/variables/{name}/"+graph.Publish, h.granted(h.publish))
}

func (h *Handler) layout(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if _, err := h.find(w, r, grant, access.Describe, graph.Variable); err != nil {
		return err
	}
	definition, err := h.config.Engine.Layout(nameOf(r))
	if err != nil {
		return err
	}
	return h.writeJSON(w, http.StatusOK, json.RawMessage(definition))
}

// prepareTransfer finds the program of a publish or a fetch, and reads its query.
func (h *Handler) prepareTransfer(r *http.Request, grant *access.Grant, verb string) (*graph.Program, graph.Request, error) {
	program, err := h.program(grant, graph.Variable, nameOf(r), verb)
	if err != nil {
		return nil, graph.Request{}, err
	}
	request, err := parseRequest(r.URL.RawQuery)
	if err == nil && request.Fields != nil {
		err = fault.Invalid.Errorf("%s moves all the tensors, so it takes no parameter fields", verb)
	}
	request.Grant = grant
	return program, request, err
}

func (h *Handler) fetch(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	program, request, err := h.prepareTransfer(r, grant, graph.Fetch)
	if err != nil {
		return err
	}
	header := setEpochs(w, program)
	file := &replyStream{w, deadline{set: http.NewResponseController(w).SetWriteDeadline, timeout: h.config.TransferTimeout}}
	request.Seat = &body{pool: &h.buffers}
	result, pinned, err := program.Fetch(inspect.WithClient(r.Context(), r.RemoteAddr), request, file.interrupt)
	if err != nil {
		header.update(program.Latest())
		return err
	}
	defer pinned.Release()
	header.update(result.Program())
	result.Release()
	w.Header().Set("Replayring-Version", strconv.FormatInt(pinned.Version(), 10))
	w.Header().Set("Content-Type", safetensorsType)
	w.Header().Set("Content-Length", strconv.Itoa(pinned.FileSize()))
	if err := pinned.Send(file); err != nil { // net/http closes the connection of a reply that is too short
		h.config.Logger.Warn("reply not delivered", "path", r.URL.Path, "client", r.RemoteAddr, "error", err)
	}
	return nil
}

func (h *Handler) publish(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	file := &bodyStream{r.Body, deadline{set: http.NewResponseController(w).SetReadDeadline, timeout: h.config.TransferTimeout}}
	result, err := h.runPublish(r, grant, file)
	if file.interrupted { // its connection's context may have ended
		w.Header().Set("Connection", "close")
	}
	if err != nil {
		return h.withOutcome(err, grant, r.URL.RawQuery)
	}
	defer result.Release()
	setEpochs(w, result.Program())
	h.writeTensors(w, r, result.Outputs, !wantsSafetensors(r))
	return nil
}

func (h *Handler) runPublish(r *http.Request, grant *access.Grant, file *bodyStream) (*graph.Result, error) {
	program, request, err := h.prepareTransfer(r, grant, graph.Publish)
	if err != nil {
		return nil, err
	}
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && !strings.EqualFold(encoding, "identity") {
		return nil, fault.Malformed.Errorf("got the Content-Encoding %q, and publish takes none", encoding)
	}
	return program.Publish(r.Context(), request, file, file.interrupt)
}

// deadline gives each read or write of a stream the transfer timeout, so that a large one may take as long as it needs.
type deadline struct {
	set     func(time.Time) error // which fails only with no connection under it
	timeout time.Duration

	mu          sync.Mutex
	interrupted bool
}

func (d *deadline) move(to time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.interrupted {
		_ = d.set(to)
	}
}

// interrupt fails the call in progress, and all later ones.
func (d *deadline) interrupt() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.interrupted = true
	_ = d.set(time.Unix(1, 0))
}

type replyStream struct {
	reply io.Writer
	deadline
}

func (s *replyStream) Write(p []byte) (int, error) {
	s.move(time.Now().Add(s.timeout))
	return s.reply.Write(p)
}

type bodyStream struct {
	body io.Reader
	deadline
}

func (s *bodyStream) Read(p []byte) (int, error) {
	s.move(time.Now().Add(s.timeout))
	n, err := s.body.Read(p)
	if errors.Is(err, io.EOF) { // net/http now reads on to see the client leave, which must not time out
		s.move(time.Time{})
	}
	return n, err
}
