package api

import (
	"errors"
	"net/http"
	"runtime/debug"

	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

var statuses = map[fault.Code]int{
	fault.Malformed:      http.StatusBadRequest,
	fault.Unauthorized:   http.StatusUnauthorized,
	fault.Forbidden:      http.StatusForbidden,
	fault.NotFound:       http.StatusNotFound,
	fault.Conflict:       http.StatusConflict,
	fault.Aborted:        http.StatusConflict,
	fault.AlreadyApplied: http.StatusConflict,
	fault.TooLarge:       http.StatusRequestEntityTooLarge,
	fault.Invalid:        http.StatusUnprocessableEntity,
	fault.NotReady:       http.StatusTooManyRequests,
	fault.Internal:       http.StatusInternalServerError,
	fault.Unavailable:    http.StatusServiceUnavailable,
	fault.OutOfSpace:     http.StatusInsufficientStorage,
}

// problem is an error as RFC 9457 writes it.
type problem struct {
	Title   string     `json:"title"`
	Status  int        `json:"status"`
	Code    fault.Code `json:"code"`
	Detail  string     `json:"detail"`
	Applied *bool      `json:"applied,omitempty"`
}

func newProblem(status int, err error) problem {
	p := problem{Title: http.StatusText(status), Status: status, Code: fault.CodeOf(err), Detail: clip(err.Error())}
	if known := (sequencedError{}); errors.As(err, &known) {
		p.Applied = &known.applied
	}
	return p
}

// sequencedError is the refusal of a request that has a seq, which an earlier attempt may have applied.
type sequencedError struct {
	error
	applied bool
}

func (e sequencedError) Unwrap() error { return e.error }

// withOutcome ends a client's doubt about its earlier attempts, whatever this one was refused for.
func (h *Handler) withOutcome(refusal error, grant *access.Grant, query string) error {
	request, err := parseRequest(query)
	if err != nil || request.Writer == "" {
		return refusal
	}
	return sequencedError{refusal, h.config.Engine.HasApplied(grant, request.Writer, request.Seq)}
}

// refusal logs a failed request, and returns its reply. A client's own mistake is logged only at the debug level.
func (h *Handler) refusal(err error, message string, attributes ...any) problem {
	p, log := newProblem(statuses[fault.CodeOf(err)], err), h.config.Logger.Debug
	if p.Code == fault.Internal {
		log = h.config.Logger.Error
	}
	log(message, append(attributes, "code", p.Code, "error", p.Detail)...)
	return p
}

func (h *Handler) writeProblem(w http.ResponseWriter, p problem) {
	switch p.Code {
	case fault.NotReady, fault.Unavailable:
		w.Header().Set("Retry-After", "1")
	case fault.Unauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	w.Header().Set("Content-Type", "application/problem+json")
	_ = h.writeJSON(w, p.Status, p) // strings and a number always marshal
}

// clip drops the middle of a text that quotes too much of a request.
func clip(text string) string {
	const kept = 2048
	if len(text) <= 2*kept {
		return text
	}
	return text[:kept] + " ... " + text[len(text)-kept:]
}

func (h *Handler) recoverPanic(w http.ResponseWriter, r *http.Request) {
	cause := recover()
	if cause == nil {
		return
	}
	if cause == any(http.ErrAbortHandler) {
		panic(cause)
	}
	h.config.Logger.Error("panic", "method", r.Method, "path", clip(r.URL.Path), "cause", cause, "stack", string(debug.Stack()))
	if w.Header().Get("Content-Type") != "" { // the reply has begun, so only a broken connection can say that it failed
		panic(http.ErrAbortHandler)
	}
	h.writeProblem(w, newProblem(http.StatusInternalServerError, errors.New("the server hit a bug, which its log describes")))
}
