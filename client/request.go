package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"time"
)

const (
	jsonType        = "application/json"
	safetensorsType = "application/x-safetensors"

	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
	untimed      = math.MaxInt64 / 2
	// trustedLength caps what is allocated ahead for a Content-Length. A longer body grows its buffer as it arrives.
	trustedLength = 256 << 20
)

type request struct {
	method, path string
	mediaType    string // of the body, and wanted for the reply
	body         []byte
	upload       *io.SectionReader // in place of body
	download     *download         // takes the body of a reply that succeeds
	wait         time.Duration     // how long the server may hold it
	needsReady   bool              // whether the route can wait for its table. If not, not_ready means that the server is overloaded
	changes      bool              // whether it may change anything
	once         bool              // whether a repeat would apply the change again
	known        outcome           // of the attempts before this series
}

type reply struct {
	status          int // 0 if there was no whole answer
	epoch, timeline string
	version         string // of fetched weights
	body            []byte
	refused         bool    // whether the body is an error of the server's own, and not a proxy's
	applied         *bool   // whether the seq has been applied, if a refusal says
	outcome         outcome // of all the attempts so far
}

// outcome is what a client knows about a change.
type outcome uint8

const (
	notApplied outcome = iota
	inDoubt
	refusedSoFar // it was in doubt, and then the server said that it had not been applied. An attempt may still arrive
	applied
)

// send repeats a request, with growing pauses, until it has an answer, runs out of time, or ctx ends.
// A change that may have been applied is never reported as refused.
//
// There are two clocks. An unreachable server gets c.retry from the first failure. After not_ready, a route that can wait
// is retried until its own timeout, and any other for c.retry.
func (c *Client) send(ctx context.Context, r request) (reply, error) {
	var outageEnds time.Time
	waitUntil, known := time.Now().Add(c.retry), r.known
	if r.needsReady {
		waitUntil = time.Now().Add(r.wait)
	}
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		answer, err := c.attempt(ctx, r)
		if r.changes {
			known = known.after(answer, err)
		}
		if answer.outcome = known; err != nil && ctx.Err() != nil {
			return answer, ctx.Err()
		}
		if r.download.hasBegun() {
			return answer, err
		}
		if r.once && known == inDoubt {
			if !answer.refused {
				err = doubtful(err)
			}
			return answer, err
		}
		var giveUp time.Time
		if errors.Is(err, NotReady) && known != inDoubt {
			giveUp = waitUntil
		} else if errors.Is(err, NotReady) || worthRetrying(err) {
			outageEnds = cmp.Or(outageEnds, time.Now().Add(c.retry))
			giveUp = outageEnds
		}
		if known == inDoubt {
			err = doubtful(err)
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

// after returns what is known of a change after one more attempt.
func (before outcome) after(answer reply, err error) outcome {
	switch {
	case err == nil, errors.Is(err, AlreadyApplied):
		return applied
	case before == inDoubt && answer.applied != nil && !*answer.applied && !errors.Is(err, Unavailable) && !errors.Is(err, Internal):
		return refusedSoFar
	case (errors.Is(err, Unavailable) || errors.Is(err, Internal)) && !neverSent(err):
		return inDoubt
	}
	return before
}

// doubtful words the last error of a change in doubt. A refusal loses its code, since it was only of a later attempt.
func doubtful(err error) error {
	if failure, ok := errors.AsType[*Error](err); ok && (failure.Code == Unavailable || failure.Code == Internal) {
		return &Error{Code: failure.Code, Status: failure.Status, Detail: failure.Detail + "; the change may have been applied", cause: failure.cause}
	}
	return Unavailable.errorf("the change may have been applied: it got no answer, and was refused when sent again: %s", err.Error())
}

func worthRetrying(err error) bool { return errors.Is(err, Unavailable) && !failedHandshake(err) }

func failedHandshake(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return untrusted || notTLS
}

func neverSent(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial" || failedHandshake(err)
}

func (c *Client) attempt(ctx context.Context, r request) (reply, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watch := time.AfterFunc(r.wait+silence, func() { cancel(errSilent) })
	defer watch.Stop()
	out, err := http.NewRequestWithContext(ctx, r.method, c.base+r.path, bytes.NewReader(r.body))
	if err != nil {
		return reply{}, Invalid.errorf("%w", err)
	}
	watchUpload(out, r, watch)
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
	watch.Reset(silence)
	if r.download != nil && in.StatusCode == http.StatusOK {
		watch.Stop() // the writer may be slow, and keep-alives notice a server that has gone
		return reply{status: in.StatusCode}, r.download.receive(c, in.Body)
	}
	body := bytes.NewBuffer(make([]byte, 0, min(in.ContentLength, trustedLength)+bytes.MinRead))
	if _, err := io.Copy(body, watched{in.Body, watch, silence, math.MaxInt}); err != nil {
		return reply{}, Unavailable.errorf("the answer from %s broke off: %w", c.address, err)
	}
	answer := reply{status: in.StatusCode, epoch: in.Header.Get("Replayring-Epoch"), timeline: in.Header.Get("Replayring-Timeline"), body: body.Bytes()}
	if answer.version = in.Header.Get("Replayring-Version"); answer.status >= http.StatusMultipleChoices {
		err := c.refusal(&answer)
		return answer, err
	}
	return answer, nil
}

// refusal returns the server's problem+json as an error. Any other body, such as a proxy's, is quoted.
func (c *Client) refusal(answer *reply) *Error {
	var problem struct {
		Error
		Applied *bool `json:"applied"`
	}
	if json.Unmarshal(answer.body, &problem) == nil && problem.Code != "" {
		answer.refused, answer.applied = true, problem.Applied
		return &problem.Error
	}
	code := Internal
	if answer.status >= http.StatusBadGateway && answer.status <= http.StatusGatewayTimeout {
		code = Unavailable
	}
	foreign := code.errorf("%s answered with the status %d and %.200q; is it a replayring server?", c.address, answer.status, answer.body)
	foreign.Status = answer.status
	return foreign
}
