package api

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/inspect"
)

// The routes of weights stream a safetensors file straight to or from a variable's own memory, so --max-body does not apply.

func (h *Handler) addWeightsRoutes() {
	h.mux.Get("/v1/variables/{name}/layout", h.granted(h.layout))
	h.mux.Get("/v1/variables/{name}/"+graph.Fetch, h.granted(h.fetch))
	h.mux.Post("/v1/variables/{name}/"+graph.Publish, answeringEarly(h.granted(h.publish)))
	for _, verb := range []string{graph.Fetch, graph.Publish} {
		h.patterns[[2]string{string(graph.Variable), verb}] = "/v1/variables/{name}/" + verb
	}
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
	request.Grant = grant
	return program, request, err
}

func (h *Handler) fetch(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	program, request, err := h.prepareTransfer(r, grant, graph.Fetch)
	if err != nil {
		return err
	}
	header := setEpochs(w, program)
	file := h.streamedReply(w)
	request.Seat = &body{pool: &h.buffers}
	result, pinned, err := program.Fetch(inspect.WithClient(r.Context(), r.RemoteAddr), request, interruptible(&file.transfer).interrupt)
	if err != nil {
		header.update(program.Latest())
		return err
	}
	defer pinned.Release()
	header.update(result.Program())
	result.Release()
	w.Header().Set("Replayring-Version", strconv.FormatInt(pinned.Version(), 10))
	w.Header().Set("Content-Type", safetensorsType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Length", strconv.Itoa(pinned.FileSize()))
	file.began = true                         // with these headers
	if err := pinned.Send(file); err != nil { // net/http closes the connection of a reply that is too short
		h.config.Logger.Warn("reply not delivered", "path", r.URL.Path, "client", r.RemoteAddr, "error", err)
	}
	return nil
}

func (h *Handler) publish(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if err := h.servePublish(w, r, grant); err != nil {
		return h.withOutcome(err, grant, r.URL.RawQuery)
	}
	return nil
}

func (h *Handler) servePublish(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	program, request, err := h.prepareTransfer(r, grant, graph.Publish)
	if err != nil {
		return err
	}
	if err := checkUnencoded(r, "publish"); err != nil {
		return err
	}
	file := h.streamedBody(w, r)
	stop := interruptible(&file.transfer)
	result, err := program.Publish(r.Context(), request, file, stop.interrupt)
	if err != nil {
		return err
	}
	defer result.Release()
	if err := result.Wait(); err != nil {
		return err
	}
	if errors.Is(file.err, io.EOF) && !stop.happened {
		w.Header().Del("Connection") // the body has ended, so the connection can go on
	}
	setEpochs(w, result.Program())
	h.writeTensors(w, r, result, !wantsSafetensors(r))
	return nil
}

// interruption lets another goroutine end a transfer.
type interruption struct {
	set func(time.Time) error

	mu       sync.Mutex
	happened bool
}

func interruptible(t *transfer) *interruption {
	i := &interruption{set: t.setDeadline}
	t.setDeadline = func(deadline time.Time) error {
		i.mu.Lock()
		defer i.mu.Unlock()
		if i.happened {
			return nil
		}
		return i.set(deadline)
	}
	return i
}

// interrupt fails the read or write in progress, and all later ones.
func (i *interruption) interrupt() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.happened = true
	_ = i.set(time.Unix(1, 0)) // this fails only with no connection
}
