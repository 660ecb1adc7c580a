package api

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

const headerTimeout = 20 * time.Second

// Server returns a server for the handler that holds connections to the configuration's limits.
// A caller that sets its ConnState must pass each call on to the one that was there.
func (h *Handler) Server() *http.Server {
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Context().Value(excessKey{}) != nil {
				h.observed(h.refuseConnection)(w, r)
				return
			}
			h.ServeHTTP(w, r)
		}),
		ReadHeaderTimeout: min(headerTimeout, h.config.TransferTimeout),
		ReadTimeout:       h.config.TransferTimeout,
		IdleTimeout:       h.config.IdleTimeout,
		MaxHeaderBytes:    h.config.MaxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(h.config.Logger.Handler(), slog.LevelWarn),
		ConnState:         h.open.change,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return h.withCaller(h.open.add(ctx, conn), conn)
		},

		DisableGeneralOptionsHandler: true, // its reply would have no deadline
	}
}

func (h *Handler) refuseConnection(w http.ResponseWriter, _ *http.Request) error {
	w.Header().Set("Connection", "close")
	return fault.NotReady.Errorf("all %d connections are busy, which is the limit (--max-connections)", h.config.MaxConnections)
}

// connections bounds how many are open. At the limit a new one replaces the one that has waited longest for
// a request, so silent clients cannot shut others out. If all are busy it is an excess, good only for a refusal.
type connections struct {
	limit  int64
	start  time.Time
	byConn sync.Map // of *connection
	served atomic.Int64
	excess atomic.Int64
	adding sync.Mutex
}

type connection struct {
	excess    bool
	idleSince atomic.Int64 // in nanoseconds from start, or busy
}

const (
	busy      = -1
	maxExcess = 64
)

type excessKey struct{}

func (c *connections) add(ctx context.Context, conn net.Conn) context.Context {
	c.adding.Lock()
	defer c.adding.Unlock()
	added := &connection{excess: c.served.Load() >= c.limit && !c.closeOldest(false, 0)}
	if added.excess {
		ctx = context.WithValue(ctx, excessKey{}, true)
		if c.excess.Load() >= maxExcess {
			c.closeOldest(true, 0)
		}
	}
	added.idleSince.Store(int64(time.Since(c.start)))
	c.count(added).Add(1)
	c.byConn.Store(conn, added)
	return ctx
}

func (c *connections) count(of *connection) *atomic.Int64 {
	if of.excess {
		return &c.excess
	}
	return &c.served
}

func (c *connections) change(conn net.Conn, state http.ConnState) {
	found, known := c.byConn.Load(conn)
	if !known {
		return
	}
	switch changed := found.(*connection); {
	case state == http.StateClosed:
		c.remove(conn)
	case changed.excess:
	case state == http.StateActive:
		changed.idleSince.Store(busy)
	case state == http.StateIdle:
		changed.idleSince.Store(int64(time.Since(c.start)))
	}
}

func (c *connections) remove(conn net.Conn) {
	if found, known := c.byConn.LoadAndDelete(conn); known {
		c.count(found.(*connection)).Add(-1)
	}
}

// closeOldest closes the longest idle of the served connections, or of the excess, if one has been idle that long.
func (c *connections) closeOldest(excess bool, idleFor time.Duration) bool {
	var oldest net.Conn
	var earliest int64
	for conn, found := range c.byConn.Range {
		since := found.(*connection).idleSince.Load()
		if found.(*connection).excess == excess && since != busy && (oldest == nil || since < earliest) {
			oldest, earliest = conn.(net.Conn), since
		}
	}
	if oldest == nil || time.Since(c.start)-time.Duration(earliest) < idleFor {
		return false
	}
	c.remove(oldest)
	closeNow(oldest)
	return true
}

// beginReply gives the client the transfer timeout to read a reply. Every route calls it just before it writes.
func (h *Handler) beginReply(w http.ResponseWriter) {
	// This fails only for a writer with no connection under it.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(h.config.TransferTimeout))
}
