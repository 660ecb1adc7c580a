// Package api serves a graph.Engine over HTTP.
package api

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/local"
	"github.com/replayring/replayring/internal/monitor"
	"github.com/replayring/replayring/tensor"
)

// Config is what a Handler needs. Only Engine is required.
type Config struct {
	Engine *graph.Engine
	Logger *slog.Logger
	// Token, if set, is a bearer token that may do everything, and Tokens are further ones. If there is any,
	// every route needs one but the health checks, the status page and /openapi.json.
	Token  string
	Tokens access.Tokens
	// Hosts are the names that a server with no token answers to, besides addresses and localhost. * is any.
	Hosts []string
	// CheckCaller, if set, says why a server with no token refuses the process at the other end of a connection.
	// It is asked once for each connection to the result of Server, and for each session.
	CheckCaller func(net.Conn) error
	// MaxBody bounds a request as sent, once decompressed, and once decoded. The default is 256 MiB.
	// Replies are bounded by the engine, which can refuse one before the run commits.
	MaxBody int
	// MaxInFlight bounds all the request bodies that are held at once, and must be above 3 × MaxBody. The default is 4 × MaxBody.
	MaxInFlight int
	// TransferTimeout is how long a client has to send a request, and again to read the reply. The default is 2 minutes.
	TransferTimeout time.Duration
	// These three hold for the result of Server. The defaults are 30 minutes, 20,000 and 64 KiB.
	IdleTimeout                    time.Duration
	MaxConnections, MaxHeaderBytes int

	Limits tensor.Limits
	// MaxShared bounds the memory that is shared with clients on this machine. The default is 4 × MaxBody.
	MaxShared int
	// MaxSessions bounds the number of those clients' connections. The default is 4,096.
	MaxSessions int
	// NoSharedMemory makes those clients send their tensors through their connections, as others do.
	NoSharedMemory bool
	// ProxiedSessions allows sessions through a proxy, which then no longer sees the calls.
	ProxiedSessions bool
}

// Snapshotter takes snapshots. The result marshals to the JSON of the reply.
type Snapshotter interface {
	Snapshot(context.Context) (any, error)
}

// Handler answers all of the service's routes.
type Handler struct {
	config   Config
	mux      *chi.Mux
	patterns map[[2]string]string // of the data routes by kind and verb, for the metrics of sessions
	buffers  bufferPool
	open     connections
	local    *local.Server
	upgrades upgrades
	monitor  *monitor.Monitor
	metrics  *monitor.Metrics
	started  atomic.Pointer[services]
	streams  atomic.Int32 // checkpoints and restores in progress
	defining sync.Mutex   // makes a change of a definition one step with its epoch check and its reply
}

type services struct {
	sources   Sources
	snapshots Snapshotter
	at        time.Time
}

// New returns a handler that leaves the engine alone, and answers 503 to the routes that need it, until Start.
func New(config Config) *Handler {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	config.MaxBody = cmp.Or(config.MaxBody, 256<<20)
	config.TransferTimeout = cmp.Or(config.TransferTimeout, 2*time.Minute)
	config.IdleTimeout = cmp.Or(config.IdleTimeout, 30*time.Minute)
	config.MaxConnections = cmp.Or(config.MaxConnections, 20_000)
	config.MaxHeaderBytes = cmp.Or(config.MaxHeaderBytes, 64<<10)
	if config.Token != "" {
		config.Tokens = config.Tokens.WithRoot(config.Token)
	}
	h := &Handler{config: config, mux: chi.NewRouter(), patterns: map[[2]string]string{}}
	h.buffers.limit = cmp.Or(int64(config.MaxInFlight), 4*int64(config.MaxBody))
	h.buffers.seats.limit(h.buffers.limit, config)
	h.open.limit, h.open.start = int64(config.MaxConnections), time.Now()
	h.buffers.decoders = make(chan struct{}, zstdDecoders)
	h.local = local.New(local.Config{
		Logger:      config.Logger,
		MaxBytes:    cmp.Or(int64(config.MaxShared), 4*int64(config.MaxBody)),
		MaxSessions: cmp.Or(config.MaxSessions, 4096),
		CheckCaller: config.CheckCaller,
		Descriptors: func() int { return descriptorLimit() / 4 },
		Session:     h.sessionConfig("local"),
	})
	h.upgrades.closing, h.upgrades.close = context.WithCancel(context.Background())
	h.addRoutes()
	h.addWeightsRoutes()
	h.addMonitoring()
	return h
}

// Start opens the routes, once the engine holds its state. Either argument may be nil.
func (h *Handler) Start(sources Sources, snapshots Snapshotter) {
	h.started.Store(&services{sources, snapshots, time.Now()})
	h.monitor.Start()
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	defer h.recoverPanic(w, r)
	h.mux.ServeHTTP(w, r)
}

// route answers a request, or returns an error with nothing written.
type route func(http.ResponseWriter, *http.Request) error

func (h *Handler) addRoutes() {
	h.mux.Use(middleware.StripSlashes)
	h.mux.NotFound(h.observed(notFound))
	h.mux.MethodNotAllowed(h.methodNotAllowed)
	for _, method := range []string{http.MethodGet, http.MethodHead} {
		h.mux.Method(method, "/healthz", h.observed(h.alive))
		h.mux.Method(method, "/readyz", h.observed(h.ready))
	}

	for _, kind := range graph.Kinds {
		collection := "/v1/" + plural(kind)
		h.mux.Get(collection, h.granted(noParams(h.list(kind))))
		h.mux.Put(collection+"/{name}", h.granted(h.define(kind)))
		h.mux.Delete(collection+"/{name}", h.granted(h.remove(kind)))
		for _, verb := range graph.Verbs(kind) {
			pattern := collection + "/{name}/" + verb
			h.patterns[[2]string{string(kind), verb}] = pattern
			if kind == graph.Variable && verb == "get" {
				h.mux.Get(collection+"/{name}", h.granted(h.run(kind, verb)))
			} else {
				h.mux.Post(pattern, h.granted(h.run(kind, verb)))
			}
		}
	}
	h.patterns[[2]string{string(graph.Table), graph.Mix}] = "/v1/tables/{name}/mix"
	h.mux.Post("/v1/tables/{name}/mix", h.granted(h.run(graph.Table, graph.Mix)))
	h.mux.Get("/v1/tables/{name}", h.granted(h.describe(graph.Table)))
	h.mux.Patch("/v1/tables/{name}", h.granted(h.tune))
	h.mux.Post("/v1/tables/{name}/copy", h.granted(h.copyTable))
	h.mux.Get("/v1/graphs/{name}", h.granted(h.describe(graph.Graph)))

	h.mux.Post("/v1/writers/{name}/withdraw", h.granted(h.withdraw))

	h.mux.Get("/v1/sources", h.granted(noParams(h.listSources)))
	h.mux.Get("/v1/sources/{name}", h.granted(noParams(h.describeSource)))
	h.mux.Post("/v1/sources/{name}/rewind", h.granted(h.rewindSource))
	h.mux.Post("/v1/snapshot", h.granted(noParams(h.snapshot)))
	h.mux.Post("/v1/checkpoint", h.granted(h.checkpoint))
	h.mux.Post("/v1/restore", answeringEarly(h.granted(h.restore)))
	h.mux.Get("/v1/local", h.granted(noParams(h.localUsage)))
	h.mux.Post("/v1/local", h.granted(noParams(h.invite)))
	h.mux.Post("/v1/session", h.granted(noParams(h.upgrade)))
}

// observed answers a route's error, and counts the request in the metrics. By itself it asks for no token.
func (h *Handler) observed(next route) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		began, err := time.Now(), error(fault.Internal) // the metrics see this if next panics
		defer func() { h.metrics.Observe(r.Method, r.Pattern, began, err) }()
		err = next(w, r)
		if _, broken := errors.AsType[brokenReply](err); broken {
			panic(http.ErrAbortHandler)
		}
		if errors.Is(err, context.Canceled) {
			err = fault.Unavailable.Errorf("the client closed its connection, so the request was dropped")
		}
		if errors.Is(err, errNoConnectionToSpare) {
			w.Header().Set("Connection", "close")
		}
		if err != nil {
			h.writeProblem(w, h.refusal(err, "request failed", "method", r.Method, "path", clip(r.URL.Path), "client", r.RemoteAddr))
		}
	}
}

func notFound(_ http.ResponseWriter, r *http.Request) error {
	return fault.NotFound.Errorf("no route %s %q; the routes are under /v1/tables, /v1/variables, /v1/graphs and /v1/sources, "+
		"and a table's verbs are %s", r.Method, r.URL.Path, fault.List(append(graph.Verbs(graph.Table), "copy"), "and"))
}

func (h *Handler) methodNotAllowed(w http.ResponseWriter, r *http.Request) {
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
		if h.mux.Match(chi.NewRouteContext(), method, strings.TrimSuffix(r.URL.EscapedPath(), "/")) {
			allowed = append(allowed, method)
		}
	}
	if allowed == nil {
		h.observed(notFound)(w, r)
		return
	}
	defer h.metrics.Observe(r.Method, "", time.Now(), fault.Invalid)
	w.Header().Set("Allow", strings.Join(allowed, ", "))
	refusal := fault.Invalid.Errorf("%q got the method %s, want %s", r.URL.Path, r.Method, strings.Join(allowed, " or "))
	h.writeProblem(w, newProblem(http.StatusMethodNotAllowed, refusal))
}

func plural(kind graph.Kind) string { return string(kind) + "s" }

// nameOf returns the name in a request's path.
func nameOf(r *http.Request) string {
	name := r.PathValue("name")
	if r.URL.RawPath != "" { // only then does chi match the path as it was escaped
		if unescaped, err := url.PathUnescape(name); err == nil {
			return unescaped
		}
	}
	return name
}
