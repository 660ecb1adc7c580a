package client

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"
)

const (
	// silence is how long no bytes may move before an attempt is given up. The request's own wait comes on top.
	silence = 30 * time.Second
	// uploadStep is how much of a body is sent between two signs of progress. A shorter body goes out with its header.
	uploadStep = 32 << 10
)

var errSilent = errors.New("it went silent")

// watchUpload restarts the timer as a long body is sent.
func watchUpload(out *http.Request, r request, timer *time.Timer) {
	body := r.upload
	if body == nil {
		if len(r.body) <= uploadStep {
			return
		}
		body = io.NewSectionReader(bytes.NewReader(r.body), 0, int64(len(r.body)))
	}
	out.ContentLength = body.Size()
	out.GetBody = func() (io.ReadCloser, error) {
		return io.NopCloser(watched{io.NewSectionReader(body, 0, body.Size()), timer, r.wait + silence, uploadStep}), nil
	}
	out.Body, _ = out.GetBody()
}

// watched restarts a timer whenever a read gives any bytes.
type watched struct {
	from     io.Reader
	timer    *time.Timer
	patience time.Duration
	step     int // the most that one read gives
}

func (w watched) Read(p []byte) (int, error) {
	n, err := w.from.Read(p[:min(len(p), w.step)])
	if n > 0 {
		w.timer.Reset(w.patience)
	}
	return n, err
}
