package api

import (
	"errors"
	"net"
	"time"
)

const (
	acceptPause = 20 * time.Millisecond
	// staleAfter is how long a connection must have been idle to give its descriptor up to a new one.
	staleAfter   = 5 * time.Second
	warnInterval = 10 * time.Second
)

// Listener returns a listener for the result of Server, which outlasts a lack of descriptors or of the kernel's memory.
// Meanwhile, new clients wait in the backlog, and idle connections make way for them.
func (h *Handler) Listener(l net.Listener) net.Listener {
	return &patientListener{Listener: l, handler: h}
}

type patientListener struct {
	net.Listener
	handler *Handler
	warned  time.Time
}

func (l *patientListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		if time.Since(l.warned) > warnInterval {
			l.warned = time.Now()
			l.handler.config.Logger.Warn("cannot accept connections for now", "error", err, "descriptor_limit", descriptorLimit())
		}
		if !l.handler.open.closeOldest(false, staleAfter) {
			time.Sleep(acceptPause)
		}
	}
}
