package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"sync"
	"time"
)

const (
	jsonType        = "application/json"
	safetensorsType = "application/x-safetensors"

	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
	// An attempt is given up after the request's own wait, plus silence, plus timePerByte for each byte sent or received.
	silence     = 30 * time.Second
	timePerByte = time.Microsecond
	untimed     = math.MaxInt64 / 2
	// trustedLength caps what is allocated ahead for a Content-Length. A longer body grows its buffer as it arrives.
	trustedLength = 256 << 20
)

type request struct {
	method, path string
	mediaType    string // of the body, and wanted for the reply
	body         []byte
	wait         time.Duration // how long the server may hold it
	needsReady   bool          // whether the route can wait for its table. If not, not_ready means that the server is overloaded
}

var errSilent = errors.New("it went silent")

type reply struct {
	status  int
	epoch   string
	body    []byte
	retried bool
}

// send repeats a request, with growing pauses, until it has an answer, runs out of time, or ctx ends.
//
// There are two clocks. An unreachable server gets c.retry from the first failure. After not_ready, a route that can wait
// is retried until its own timeout, and any other for c.retry.
func (c *Client) send(ctx context.Context, r request) (reply, error) {
	var outageEnds time.Time
	waitUntil := time.Now().Add(c.retry)
	if r.needsReady {
		waitUntil = time.Now().Add(r.wait)
	}
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		answer, err := c.attempt(ctx, r)
		answer.retried = !outageEnds.IsZero()
		if err != nil && ctx.Err() != nil {
			return answer, ctx.Err()
		}
		var giveUp time.Time
		if errors.Is(err, NotReady) {
			giveUp = waitUntil
		} else if worthRetrying(err) {
			outageEnds = cmp.Or(outageEnds, time.Now().Add(c.retry))
			giveUp = outageEnds
		}
		if !time.Now().Before(giveUp) {
			return answer, err
		}
		select {
		case <-ctx.Done():
			return answer, fmt.Errorf("%w, after: %w", ctx.Err(), err)
		case <-time.After(pause):
		}
	}
}

func worthRetrying(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return errors.Is(err, Unavailable) && !untrusted && !notTLS
}

func (c *Client) attempt(ctx context.Context, r request) (reply, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watch := time.AfterFunc(r.wait+silence+time.Duration(len(r.body))*timePerByte, func() { cancel(errSilent) })
	defer watch.Stop()
	out, err := http.NewRequestWithContext(ctx, r.method, c.base+r.path, bytes.NewReader(r.body))
	if err != nil {
		return reply{}, Invalid.errorf("%w", err)
	}
	out.Header.Set("Content-Type", r.mediaType)
	out.Header.Set("Accept", r.mediaType)
	if c.token != "" {
		out.Header.Set("Authorization", "Bearer "+c.token)
	}
	in, err := c.transport.RoundTrip(out)
	if err != nil {
		return reply{}, Unavailable.errorf("no answer from %s: %w", c.address, err)
	}
	defer in.Body.Close()
	watch.Reset(silence + time.Duration(in.ContentLength)*timePerByte)
	body := bytes.NewBuffer(make([]byte, 0, min(in.ContentLength, trustedLength)+bytes.MinRead))
	if _, err := io.Copy(body, in.Body); err != nil {
		return reply{}, Unavailable.errorf("the answer from %s broke off: %w", c.address, err)
	}
	answer := reply{status: in.StatusCode, epoch: in.Header.Get("Replayring-Epoch"), body: body.Bytes()}
	if answer.status >= http.StatusMultipleChoices {
		return answer, c.refusal(answer)
	}
	return answer, nil
}

// refusal returns the server's problem+json as an error. Any other body, such as a proxy's, is quoted.
func (c *Client) refusal(answer reply) *Error {
	var problem Error
	if json.Unmarshal(answer.body, &problem) == nil && problem.Code != "" {
		return &problem
	}
	code := Internal
	if answer.status >= http.StatusBadGateway && answer.status <= http.StatusGatewayTimeout {
		code = Unavailable
	}
	foreign := code.errorf("%s answered with the status %d and %.200q; is it a replayring server?", c.address, answer.status, answer.body)
	foreign.Status = answer.status
	return foreign
}

// writer is a name and a sequence number, by which the server recognises a repeated request.
// It remembers only a writer's latest seq, so a writer has one request in flight at a time.
type writer struct {
	name string
	seq  int64
}

// writerPool lends each call a writer. It grows to the largest number of calls that ran at once.
type writerPool struct {
	mu   sync.Mutex
	idle []writer
}

func (p *writerPool) take() writer {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		return writer{name: rand.Text()}
	}
	w := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	w.seq++
	return w
}

func (p *writerPool) put(w writer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, w)
}
