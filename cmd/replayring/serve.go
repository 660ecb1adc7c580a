package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest"
	"github.com/replayring/replayring/internal/config"
	"github.com/replayring/replayring/internal/peer"
	"github.com/replayring/replayring/internal/store"
)

const shutdownGrace = 10 * time.Second

// Run serves until SIGINT or SIGTERM. A second signal ends the process at once.
func (c *serveCommand) Run() error {
	defer runtime.KeepAlive(newBallast())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // restores the default handling, for a second signal
	if c.Attached {
		var detach context.CancelFunc
		ctx, detach = attach(ctx)
		defer detach()
	}
	s, err := newServer(c, c.logger(os.Stderr))
	if err != nil {
		return err
	}
	return s.run(ctx)
}

func (c *serveCommand) logger(w io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: c.LogLevel}
	if c.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

// server holds the parts of a running service.
type server struct {
	flags     *serveCommand
	log       *slog.Logger
	config    *config.File
	devices   *devices
	listeners []listener
	peers     *peer.Identifier // nil with a token or --insecure
	engine    *graph.Engine
	handler   *api.Handler
	http      *http.Server
	store     *store.Store // nil without --data-dir
	sources   *ingest.Sources

	connections sync.WaitGroup
}

// newServer does the quick steps that can fail: it reads the configuration, and opens the device and the listeners.
// The caller must call run, which closes them.
func newServer(c *serveCommand, log *slog.Logger) (s *server, err error) {
	s = &server{flags: c, log: log}
	if s.config, err = config.Load(c.Config); err != nil {
		return nil, err
	}
	if c.Token != "" {
		if err := s.config.Tokens.CheckSecret(c.Token); err != nil {
			return nil, fmt.Errorf("--token: %w", err)
		}
	}
	if s.devices, err = openDevices(c, log); err != nil {
		return nil, err
	}
	hasToken := c.Token != "" || len(s.config.Tokens) > 0
	if s.listeners, err = c.listen(hasToken); err != nil {
		return nil, errors.Join(err, s.devices.close())
	}
	var checkCaller func(net.Conn) error
	if !hasToken && !c.Insecure {
		s.peers = peer.Open()
		checkCaller = s.callerCheck(s.peers.Probe, s.peers.User)
	}
	s.engine = graph.New(graph.Config{
		Host:      s.devices.host,
		Device:    s.devices.named,
		Placement: s.config.Placement,
		Limits:    c.engineLimits(),
		Logger:    log,
	})
	s.handler = api.New(api.Config{
		Engine:      s.engine,
		Logger:      log,
		Token:       c.Token,
		Tokens:      s.config.Tokens,
		Hosts:       c.hosts(),
		CheckCaller: checkCaller,
		MaxBody:     int(c.MaxBody),
		MaxInFlight: int(c.Max.InFlight),
		Limits:      c.decoderLimits(),

		TransferTimeout: c.TransferTimeout,
		IdleTimeout:     c.IdleTimeout,
		MaxConnections:  int(c.Max.Connections),
		MaxHeaderBytes:  int(c.Max.HTTPHeader),

		MaxSessions:    int(c.Max.Sessions),
		MaxShared:      int(c.Max.Shared),
		NoSharedMemory: c.NoSharedMemory,

		ProxiedSessions: c.ProxiedSessions,
	})
	s.http = s.handler.Server()
	limitConnections := s.http.ConnState
	s.http.ConnState = func(conn net.Conn, state http.ConnState) {
		limitConnections(conn, state)
		switch state {
		case http.StateNew:
			s.connections.Add(1)
		case http.StateClosed, http.StateHijacked: // the handler waits for its own sessions
			s.connections.Done()
		}
	}
	return s, nil
}

// run serves until ctx ends or something fails, and then closes everything.
func (s *server) run(ctx context.Context) (err error) {
	defer func() { err = errors.Join(err, s.close()) }()
	failed := make(chan error, len(s.listeners))
	// Restoring can take minutes, so with a data directory the server answers health checks meanwhile.
	// Without one it starts accepting only when it is ready, so that no first request gets a 503.
	if s.flags.DataDir != "" {
		s.accept(failed)
	}
	if err := s.prepare(ctx); err != nil {
		if errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}
	if s.flags.DataDir == "" {
		s.accept(failed)
	}
	memory, _ := s.engine.Reserved()
	s.log.Info("ready", "tables", len(s.engine.Names(graph.Table)), "memory", byteSize(memory).String())
	if s.flags.Attached {
		fmt.Println(s.listeners[0].url)
	}
	return s.wait(ctx, failed)
}

func (s *server) accept(failed chan<- error) {
	kept := slog.String("data_dir", s.flags.DataDir)
	if s.flags.DataDir == "" {
		kept = slog.String("data", "nothing is kept across a restart; see --data-dir")
	}
	for _, l := range s.listeners {
		go func() { failed <- fmt.Errorf("serving on %s: %w", l.address, s.http.Serve(s.handler.Listener(l))) }()
		s.log.Info("serving", "address", l.address, "url", l.url,
			"device", s.devices.standard.Name(), "memory_limit", byteSize(s.devices.hostLimit).String(), kept)
	}
}

// prepare restores the state, applies the configuration, and opens the routes.
func (s *server) prepare(ctx context.Context) (err error) {
	if err := s.config.OpenDevices(s.devices.named); err != nil {
		return err
	}
	var snapshots api.Snapshotter
	if c := s.flags; c.DataDir != "" {
		options := store.Options{Dir: c.DataDir, SyncAlways: c.Fsync == "always", LogFactor: int(c.LogFactor), Logger: s.log}
		if s.store, err = store.Open(ctx, s.engine, options); err != nil {
			return err
		}
		snapshots = s.store
	}
	options := ingest.Options{Logger: s.log, MaxBody: int(s.flags.MaxBody), Limits: s.flags.decoderLimits(), HasDataDir: s.store != nil}
	if s.sources, err = s.config.Apply(s.engine, options); err != nil {
		return err
	}
	s.handler.Start(s.sources, snapshots)
	return nil
}

// wait returns when the server should exit. After a device's fault it stays up, and answers requests with 503.
func (s *server) wait(ctx context.Context, failed <-chan error) error {
	stopped := s.engine.Stopped()
	for {
		select {
		case <-ctx.Done():
			return s.engine.Err()
		case err := <-failed:
			return err
		case <-stopped:
			if !s.devices.faulted() {
				return s.engine.Err()
			}
			s.log.Error("a device has failed; requests get 503 until a restart", "error", s.engine.Err())
			stopped = nil
		}
	}
}

// close ends the traffic first, so that the store's last sync covers all that was acknowledged.
func (s *server) close() (err error) {
	s.log.Info("shutting down")
	s.engine.Drain()
	ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	if errors.Is(s.http.Shutdown(ctx), context.DeadlineExceeded) {
		s.log.Warn("closing connections that are still busy", "waited", shutdownGrace.String())
		s.http.Close()
	}
	s.handler.Close()
	s.connections.Wait()        // a reply that is still being written reads device memory, which is freed below
	closeListeners(s.listeners) // those that were never served
	if s.peers != nil {
		s.peers.Close()
	}
	if s.sources != nil {
		err = s.sources.Close()
	}
	if s.store != nil {
		err = errors.Join(err, s.store.Close())
	}
	s.engine.Close()
	return errors.Join(err, s.devices.close())
}
