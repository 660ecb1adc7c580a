package monitor

import (
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/replayring/replayring/internal/fault"
)

// Metrics serves one server's metrics. Only requests are counted as they happen; the rest is read by each scrape.
type Metrics struct {
	http.Handler
	requests *prometheus.HistogramVec
}

// NewMetrics returns metrics that call state for each scrape.
func NewMetrics(state func() State, logger *slog.Logger) *Metrics {
	requests := prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "replayring_request_duration_seconds",
		Help:    "Time from the start of a request to the end of its reply, waits included.",
		Buckets: []float64{1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60},
	}, []string{"method", "route", "code"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(requests, collector(state),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return &Metrics{requests: requests, Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog:      slog.NewLogLogger(logger.Handler(), slog.LevelWarn),
		ErrorHandling: promhttp.ContinueOnError,
	})}
}

// Observe counts a request that has ended. route is the router's pattern, or "" if none matched.
// Unmatched requests share one label, so that clients cannot create series without limit.
func (m *Metrics) Observe(method, route string, began time.Time, err error) {
	code := "ok"
	if err != nil {
		code = string(fault.CodeOf(err))
	}
	if route == "" {
		method, route = "other", "other"
	}
	m.requests.WithLabelValues(method, route, code).Observe(time.Since(began).Seconds())
}
