package api

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
)

// grantedRoute is a route that checks for itself what the request's token may do.
type grantedRoute func(http.ResponseWriter, *http.Request, *access.Grant) error

// granted lets a request through if it has a token, where one is needed, and the server is ready.
func (h *Handler) granted(next grantedRoute) http.HandlerFunc {
	return h.observed(func(w http.ResponseWriter, r *http.Request) error {
		grant, err := h.identify(r)
		if err := cmp.Or(err, h.checkReady()); err != nil {
			return err
		}
		return next(w, r, grant)
	})
}

var crossOrigin = http.NewCrossOriginProtection()

// identify returns what a request may do.
func (h *Handler) identify(r *http.Request) (*access.Grant, error) {
	if err := crossOrigin.Check(r); err != nil {
		return nil, fault.Forbidden.Errorf("a web page from another origin may not send %s: %w", r.Method, err)
	}
	if len(h.config.Tokens) == 0 {
		return nil, cmp.Or(h.checkCaller(r), h.checkHost(r))
	}
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return nil, fault.Unauthorized.Errorf("this server needs the header Authorization: Bearer TOKEN")
	}
	grant, found := h.config.Tokens.Find(secret)
	if !found {
		return nil, fault.Unauthorized.Errorf("the bearer token is not one of this server's")
	}
	return grant, nil
}

// callerKey is the key, in a connection's context, of a function that returns what CheckCaller said of it.
type callerKey struct{}

// withCaller defers the check of a connection until a request needs it, so that health checks cost none.
func (h *Handler) withCaller(ctx context.Context, conn net.Conn) context.Context {
	if h.config.CheckCaller == nil {
		return ctx
	}
	return context.WithValue(ctx, callerKey{}, sync.OnceValue(func() error { return h.config.CheckCaller(conn) }))
}

func (h *Handler) checkCaller(r *http.Request) error {
	if h.config.CheckCaller == nil {
		return nil
	}
	reason := errNoConnection
	if check, found := r.Context().Value(callerKey{}).(func() error); found {
		reason = check()
	}
	if reason == nil {
		return nil
	}
	return fault.Forbidden.Errorf("this server has no token, so only its own user and root get in, and %w; "+
		"start it with --token and send that token, or with --insecure to let anybody in", reason)
}

var errNoConnection = errors.New("the request came on no connection that it knows")

// checkHost stops DNS rebinding, in which a web page points its own name at this server and so has the same origin.
// That is not possible with an address, with localhost or over a Unix socket.
func (h *Handler) checkHost(r *http.Request) error {
	name := strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")
	allows := func(allowed string) bool { return allowed == "*" || strings.EqualFold(allowed, name) }
	if name == "" || allows("localhost") || slices.ContainsFunc(h.config.Hosts, allows) {
		return nil
	}
	if _, isUnix := r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr); isUnix {
		return nil
	}
	if _, err := netip.ParseAddr(name); err != nil {
		return fault.Forbidden.Errorf("this server has no token, so it answers only to names that it knows, and %.260q is not one; "+
			"use its address, or start it with --allow-host or a token", name)
	}
	return nil
}

// program returns a data route that a token may run. A refusal does not say whether a table or variable exists.
func (h *Handler) program(grant *access.Grant, kind graph.Kind, name, verb string) (*graph.Program, error) {
	if kind != graph.Graph {
		if err := h.config.Engine.Permit(grant, access.Describe, kind, name); err != nil {
			return nil, err
		}
	}
	program, err := h.config.Engine.Program(kind, name, verb)
	if err != nil {
		return nil, err
	}
	return program, program.Permit(grant)
}
