// Package client talks to a replayring server over HTTP, HTTPS or a Unix socket.
//
// A call that loses its connection is sent again. Each change carries a writer name and a sequence
// number, so it applies once. A call waits for a table to be ready only when given
// Param("timeout", duration), and ends early when its context does.
package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

const (
	defaultRetry    = 30 * time.Second
	connectTimeout  = 10 * time.Second
	idleConnections = 1024
)

// Options are the optional settings of a Client.
type Options struct {
	// Token is the server's bearer token.
	Token string
	// TLS is used for https. Nil trusts the system's certificates.
	TLS *tls.Config
	// Retry is how long a call keeps trying a server that is unreachable, restoring, overloaded or shutting down.
	// Zero is 30 seconds, and a negative value makes one attempt.
	Retry time.Duration
}

// Client is a pool of connections to one server. Many goroutines may use it at once.
type Client struct {
	address   string // as the user wrote it
	base      string
	token     string
	retry     time.Duration
	transport *http.Transport
	// Most samples change nothing, and the server keeps only a rough count of those. With writers of their own,
	// they do not blur the count of the other calls.
	writers, samplers writerPool
}

// New returns a client of the server at http://HOST:PORT, https://HOST:PORT or unix:PATH.
// It sends nothing until the first call.
func New(address string, options Options) (*Client, error) {
	dialer := &net.Dialer{Timeout: connectTimeout}
	c := &Client{
		address: strings.TrimSpace(address),
		token:   strings.TrimSpace(options.Token),
		retry:   cmp.Or(options.Retry, defaultRetry),
		transport: &http.Transport{
			DialContext:         dialer.DialContext,
			TLSClientConfig:     options.TLS,
			TLSHandshakeTimeout: connectTimeout,
			MaxIdleConnsPerHost: idleConnections,
			DisableCompression:  true,
		},
	}
	if strings.ContainsFunc(c.token, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		return nil, Invalid.errorf("the token holds a control character, which a header cannot carry")
	}
	if path, isUnix := strings.CutPrefix(c.address, "unix:"); isUnix && path != "" {
		c.base = "http://localhost"
		c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", path)
		}
		return c, nil
	}
	u, err := url.Parse(c.address)
	if err == nil && u.User != nil {
		return nil, Invalid.errorf("the address holds a user or a password; pass the token by itself")
	}
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || strings.ContainsAny(c.address, "?#") {
		return nil, Invalid.errorf("the address is %q, want http://HOST:PORT, https://HOST:PORT or unix:PATH", address)
	}
	c.base = strings.TrimRight(u.String(), "/")
	return c, nil
}

// Close closes the idle connections. The client opens new ones if it is used again.
func (c *Client) Close() { c.transport.CloseIdleConnections() }
