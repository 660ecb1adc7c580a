package api

import (
	"encoding/json"
	"errors"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/session"
)

// Close ends the sessions, once their running calls are done. Drain the engine first.
func (h *Handler) Close() {
	h.monitor.Stop()
	h.upgrades.end()
	h.local.Close()
	h.upgrades.running.Wait()
}

// sessionConfig is for the sessions whose calls the metrics count under this method.
func (h *Handler) sessionConfig(method string) session.Config {
	return session.Config{
		MaxText:         4 * h.config.MaxHeaderBytes,
		TransferTimeout: h.config.TransferTimeout,
		Refuse:          h.refuseCall,
		Observe: func(target string, began time.Time, refusal error) {
			if end := strings.IndexAny(target, "?\n"); end >= 0 {
				target = target[:end]
			}
			kind, _, verb, _ := splitDataPath(target)
			h.metrics.Observe(method, h.patterns[[2]string{string(kind), verb}], began, refusal)
		},
	}
}

// sessionService is the data routes, for the client of one session.
type sessionService struct {
	*Handler
	grant *access.Grant
	// giveUpConnection ends a session that holds one of the HTTP connections, after the call in hand. It is nil for the others.
	giveUpConnection func()
	// A trainer repeats its query, so the last one is kept as parsed. Runs only read its parameters.
	query  string
	parsed graph.Request

	bodyBytes int // of the call in hand
}

func (s *sessionService) Buffer(size uint64) ([]byte, func(), error) {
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

func (s *sessionService) Prepare(target string, body []byte) (program *graph.Program, request graph.Request, err error) {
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

func (s *sessionService) Explain(target string, refusal error) error {
	if errors.Is(refusal, errNoConnectionToSpare) {
		s.giveUpConnection()
	}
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

func (h *Handler) refuseCall(err error) (status int, text []byte) {
	p := h.refusal(err, "a session's call failed")
	text, _ = json.Marshal(p) // strings and a number always marshal
	return p.Status, text
}
