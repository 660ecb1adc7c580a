package api

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

// Close ends the sessions on shared memory, once their running calls are done. Drain the engine first.
func (h *Handler) Close() {
	h.monitor.Stop()
	h.local.Close()
}

// invite gives a client that has passed access control the way to shared memory, where it has the same rights.
func (h *Handler) invite(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
	if h.config.NoSharedMemory {
		return fault.Conflict.Errorf("this server shares no memory (--no-shared-memory)")
	}
	invitation, err := h.local.Invite(&localService{Handler: h, grant: grant})
	if err != nil {
		return err
	}
	w.Header().Set("Cache-Control", "no-store")
	return h.writeJSON(w, http.StatusOK, invitation)
}

func (h *Handler) localUsage(w http.ResponseWriter, _ *http.Request, _ *access.Grant) error {
	return h.writeJSON(w, http.StatusOK, h.local.Usage())
}

// localService is the data routes, for the caller of one invite.
type localService struct {
	*Handler
	grant *access.Grant
	// A trainer repeats its query, so the last one is kept as parsed. Runs only read its parameters.
	query  string
	parsed graph.Request

	bodyBytes int // of the call in hand
}

func (s *localService) Buffer(size uint64) ([]byte, func(), error) {
	if size > uint64(s.config.MaxBody) {
		return nil, nil, fault.TooLarge.Errorf("the body has %d bytes; the limit is %d (--max-body)", size, s.config.MaxBody)
	}
	if size == 0 {
		return nil, func() {}, nil
	}
	b, err := s.buffers.get(int(size))
	if err != nil {
		return nil, nil, err
	}
	return b.data, func() { s.buffers.put(b) }, nil
}

func (s *localService) Prepare(target string, body []byte) (program *graph.Program, request graph.Request, err error) {
	if err := s.checkReady(); err != nil {
		return nil, request, err
	}
	path, query, _ := strings.Cut(target, "?")
	kind, name, verb, found := splitDataPath(path)
	if !found {
		return nil, request, fault.NotFound.Errorf("no data route %.300q, want one such as /v1/tables/NAME/sample", path)
	}
	if program, err = s.program(s.grant, kind, name, verb); err != nil {
		return nil, request, err
	}
	if query != s.query {
		if request, err = parseRequest(query); err != nil {
			return nil, request, err
		}
		s.query, s.parsed = query, request
	}
	request = s.parsed
	request.Grant, request.Seat, s.bodyBytes = s.grant, s, len(body)
	request.Inputs, err = s.decoder(program).Safetensors(body)
	return program, request, err
}

func (s *localService) Explain(target string, refusal error) error {
	_, query, _ := strings.Cut(target, "?")
	return s.withOutcome(refusal, s.grant, query)
}

func splitDataPath(path string) (kind graph.Kind, name, verb string, found bool) {
	rest, versioned := strings.CutPrefix(path, "/v1/")
	collection, rest, _ := strings.Cut(rest, "/")
	name, verb, _ = strings.Cut(rest, "/")
	name, err := url.PathUnescape(name)
	singular, isPlural := strings.CutSuffix(collection, "s")
	kind = graph.Kind(singular)
	return kind, name, verb, versioned && isPlural && err == nil && slices.Contains(graph.Kinds, kind)
}

func (h *Handler) refuseLocal(err error) (status int, text []byte) {
	p := h.refusal(err, "local request failed")
	text, _ = json.Marshal(p) // strings and a number always marshal
	return p.Status, text
}
