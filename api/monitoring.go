package api

import (
	"cmp"
	"net/http"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/monitor"
	"github.com/replayring/replayring/internal/statuspage"
)

const listedWaiters = 200

func (h *Handler) addMonitoring() {
	h.monitor = monitor.New(h.config.Engine)
	h.metrics = monitor.NewMetrics(h.state, h.config.Logger)
	// These three hold no data, so they need no token.
	h.mux.Get("/", h.observed(h.page))
	h.mux.Get("/static/{name}", h.observed(h.page))
	h.mux.Get("/openapi.json", h.observed(h.openAPI))

	h.mux.Get("/metrics", h.observed(h.scrape))
	h.mux.Get("/v1/server", h.granted(noParams(h.describeServer)))
	h.mux.Get("/v1/waiters", h.granted(noParams(h.listWaiters)))
	h.mux.Get("/v1/tables/{name}/statistics", h.granted(noParams(h.statistics)))
}

func (h *Handler) page(w http.ResponseWriter, r *http.Request) error {
	h.beginReply(w)
	return statuspage.Serve(w, nameOf(r))
}

// scrape also answers while the server is not ready, which is when metrics matter most.
// Metrics concern the whole server, so a token that is limited to some tables gets none.
func (h *Handler) scrape(w http.ResponseWriter, r *http.Request) error {
	grant, err := h.identify(r)
	if err := cmp.Or(err, grant.CheckAll(access.Read)); err != nil {
		return err
	}
	h.beginReply(w)
	h.metrics.ServeHTTP(w, r)
	return nil
}

func (h *Handler) state() monitor.State {
	state, started := monitor.State{Shared: h.local.Usage()}, h.started.Load()
	if started == nil {
		return state
	}
	if h.checkReady() == nil {
		state.Engine = h.config.Engine
	}
	if store, ok := started.snapshots.(interface{ Inspect() inspect.Store }); ok {
		state.Store = new(store.Inspect())
	}
	state.Sources = started.statuses()
	return state
}

func (h *Handler) listWaiters(w http.ResponseWriter, _ *http.Request, grant *access.Grant) error {
	if !grant.Has(access.Read) {
		return grant.Lacks(access.Read, "see who is waiting")
	}
	limited := grant.CheckAll(access.Read) != nil
	total, waiters := h.config.Engine.SomeWaiters(listedWaiters, func(kind graph.Kind, name string) bool {
		return !limited || h.config.Engine.Permit(grant, access.Read, kind, name) == nil
	})
	return h.writeJSON(w, http.StatusOK, map[string]any{"total": total, "waiters": waiters})
}

// describeServer lets a client notice a restart, and tell whether the tables can have outlived it.
func (h *Handler) describeServer(w http.ResponseWriter, _ *http.Request, _ *access.Grant) error {
	started := h.started.Load()
	return h.writeJSON(w, http.StatusOK, map[string]any{
		"started": float64(started.at.UnixMicro()) / 1e6, "uptime": time.Since(started.at).Seconds(), "durable": started.snapshots != nil,
	})
}

func (h *Handler) statistics(w http.ResponseWriter, r *http.Request, grant *access.Grant) error {
	if err := grant.Check(access.Read, access.Table, nameOf(r)); err != nil {
		return err
	}
	statistics, err := h.monitor.Statistics(nameOf(r))
	if err != nil {
		return err
	}
	setEpoch(w, statistics.Epoch)
	return h.writeJSON(w, http.StatusOK, statistics)
}
