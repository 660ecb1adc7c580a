// Package graph is the catalog of tables, variables and graphs, and the one executor through which
// they are read and changed. Every operation is a [Program], and every run of one is a transaction.
package graph

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/retry"
)

// Config is what an engine is made from. Only Host is required.
type Config struct {
	Host device.Device
	// Device returns the device that a definition names, or the server's for "". It must always give
	// the same value for the same device. If it is nil there is only the host.
	Device func(name string) (device.Device, error)
	// Placement reports whether the server's configuration declares a table or variable, which then cannot be altered.
	// If so, it names the device on which to restore it, in place of the stored one.
	Placement func(kind Kind, name string) (device string, ok bool)
	Limits    Limits
	Logger    *slog.Logger
	Clock     Clock // nil for the system's
}

// Limits bound what clients can ask for. A zero field takes its default.
type Limits struct {
	Rank, Fields, Nodes int
	Iterations          int // of all the loops of one run
	RunTime             time.Duration
	WorkingBytes        int // of one run
	TotalWorkingBytes   int // of all runs, until their replies are sent; at least WorkingBytes
	ReplyBytes          int

	Tables, Variables, Graphs, Writers, Waiters int
}

func (l Limits) withDefaults() Limits {
	reply := cmp.Or(l.ReplyBytes, 256<<20)
	working := cmp.Or(l.WorkingBytes, 4*reply)
	return Limits{
		Rank: cmp.Or(l.Rank, 8), Fields: cmp.Or(l.Fields, 256), Nodes: cmp.Or(l.Nodes, 4096),
		Iterations: cmp.Or(l.Iterations, 100_000), RunTime: cmp.Or(l.RunTime, 5*time.Second),
		WorkingBytes: working, TotalWorkingBytes: cmp.Or(l.TotalWorkingBytes, 2*min(working, math.MaxInt/2)), ReplyBytes: reply,
		Tables: cmp.Or(l.Tables, 1024), Variables: cmp.Or(l.Variables, 16384), Graphs: cmp.Or(l.Graphs, 1024),
		Writers: cmp.Or(l.Writers, 65536), Waiters: cmp.Or(l.Waiters, 16384),
	}
}

// Engine holds the state of one server. It is safe for concurrent use.
type Engine struct {
	config  Config
	limits  Limits
	catalog catalog
	writers *retry.Cache
	marks   marks
	rewinds rewinds
	runs    sync.Pool
	waiters atomic.Int64
	parked  sync.Map // the wait of each *run that is waiting
	lapses  lapses
	scratch *semaphore.Weighted // of Limits.TotalWorkingBytes

	requested atomic.Bool // since a throttle last looked

	journal Journal
	// recording is held shared from a run's journal record until its effects are in memory.
	recording sync.RWMutex

	draining context.Context
	drain    context.CancelFunc
	stopped  chan struct{}
	closed   atomic.Bool
	failure  atomic.Pointer[error]
}

// New returns an empty engine that journals nothing. See Resume.
func New(config Config) *Engine {
	e := &Engine{config: config, limits: config.Limits.withDefaults(), stopped: make(chan struct{})}
	e.config.Logger = cmp.Or(config.Logger, slog.Default())
	e.config.Clock = cmp.Or(config.Clock, Clock(systemClock{time.Now()}))
	e.draining, e.drain = context.WithCancel(context.Background())
	e.scratch = semaphore.NewWeighted(int64(e.limits.TotalWorkingBytes))
	e.catalog.byName, e.catalog.byEpoch = map[Kind]map[string]*entry{Table: {}, Variable: {}, Graph: {}}, map[string]*entry{}
	e.writers = retry.New(e.limits.Writers, e.limits.ReplyBytes)
	e.marks.values = map[string][]byte{}
	return e
}

// Drain fails the requests that wait, now and from now on, with fault.Unavailable.
func (e *Engine) Drain() { e.drain() }

// Close drains the engine, waits for the runs in progress, and frees all tables and variables.
func (e *Engine) Close() {
	e.Drain()
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	e.closed.Store(true)
	for _, entry := range e.catalog.all() {
		e.catalog.drop(entry)
	}
}

// Stop makes every later request fail, because the state in memory or on disk is in doubt.
func (e *Engine) Stop(cause error) {
	err := fault.Unavailable.Errorf("the server has stopped serving: %w", cause)
	if e.failure.CompareAndSwap(nil, &err) {
		close(e.stopped)
	}
}

// Err returns why the engine has stopped, or nil if it has not.
func (e *Engine) Err() error {
	if err := e.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Stopped is closed once Err is set.
func (e *Engine) Stopped() <-chan struct{} { return e.stopped }

var errShuttingDown = fault.Unavailable.Errorf("the server is shutting down")

func (e *Engine) available() error {
	if e.closed.Load() {
		return errShuttingDown
	}
	return e.Err()
}

// stopOn stops the engine if err is not nil, and then returns the reason that requests get.
func (e *Engine) stopOn(err error) error {
	if err == nil {
		return nil
	}
	e.Stop(err)
	return e.Err()
}

func (e *Engine) device(name string) (device.Device, error) {
	if e.config.Device != nil {
		return e.config.Device(name)
	}
	if name != "" && name != "auto" && name != e.config.Host.Name() {
		return nil, fault.Invalid.Errorf("there is no device %.40q, only %q", name, e.config.Host.Name())
	}
	return e.config.Host, nil
}
