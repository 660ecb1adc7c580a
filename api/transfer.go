package api

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// stretchBytes is how much of a transfer must pass within the transfer timeout.
const stretchBytes = 1 << 20

// transfer is a body or a reply of any size. The client gets the transfer timeout for each stretch of it,
// and the time that the server takes in between does not count.
type transfer struct {
	setDeadline func(time.Time) error
	timeout     time.Duration
	waited      time.Duration // in this stretch
	bytes       int64
	err         error // the first, after which the connection is left alone
}

// step reads or writes data, as far as the end of the stretch.
func (t *transfer) step(move func([]byte) (int, error), data []byte) (int, error) {
	if t.err != nil {
		return 0, t.err
	}
	began := time.Now()
	_ = t.setDeadline(began.Add(t.timeout - t.waited)) // this fails only with no connection
	n, err := move(data[:min(len(data), int(stretchBytes-t.bytes%stretchBytes))])
	t.waited += time.Since(began)
	if t.bytes += int64(n); n > 0 && t.bytes%stretchBytes == 0 {
		t.waited = 0
	}
	t.err = err
	return n, err
}

// checkUnencoded refuses a compressed body, since a streamed one is read as it is.
func checkUnencoded(r *http.Request, what string) error {
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && !strings.EqualFold(encoding, "identity") {
		return fault.Malformed.Errorf("got the Content-Encoding %.40q, and %s takes none", encoding, what)
	}
	return nil
}

type streamedBody struct {
	transfer
	body io.Reader
}

func (h *Handler) streamedBody(w http.ResponseWriter, r *http.Request) *streamedBody {
	return &streamedBody{transfer{setDeadline: http.NewResponseController(w).SetReadDeadline, timeout: h.config.TransferTimeout}, r.Body}
}

func (b *streamedBody) Read(into []byte) (int, error) {
	switch n, err := b.step(b.body.Read, into); {
	case err == nil || errors.Is(err, io.EOF):
		return n, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, fault.Malformed.Errorf("less than 1 MiB of the body arrived within %v (--transfer-timeout)", b.timeout)
	default:
		return n, fault.Malformed.Errorf("cannot read the body: %w", err)
	}
}

// streamedReply sends its status with its first bytes.
type streamedReply struct {
	transfer
	w     http.ResponseWriter
	began bool
}

func (h *Handler) streamedReply(w http.ResponseWriter) *streamedReply {
	return &streamedReply{transfer: transfer{setDeadline: http.NewResponseController(w).SetWriteDeadline, timeout: h.config.TransferTimeout}, w: w}
}

func (r *streamedReply) Write(data []byte) (written int, err error) {
	if !r.began {
		r.began = true
		r.w.Header().Set("Content-Type", "application/octet-stream")
		r.w.Header().Set("X-Content-Type-Options", "nosniff")
	}
	for written < len(data) {
		n, err := r.step(r.w.Write, data[written:])
		if written += n; errors.Is(err, os.ErrDeadlineExceeded) {
			return written, fault.Unavailable.Errorf("the client read less than 1 MiB within %v (--transfer-timeout)", r.timeout)
		} else if err != nil {
			return written, fault.Unavailable.Errorf("cannot send the reply: %w", err)
		}
	}
	return written, nil
}

// brokenReply is a route's error after its reply has begun. Only a broken connection can then say that it failed.
type brokenReply struct{ error }

func (b brokenReply) Unwrap() error { return b.error }
