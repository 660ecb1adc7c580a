package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
)

// server is the process under test, through all its restarts on one data directory.
type server struct {
	binary, dir string
	proxy       *proxy
	log         io.Writer
	fail        func(error) // for an error in the log, or an exit that nobody asked for

	instance             *instance // the current or last process
	starts               atomic.Int64
	snapshots, tornTails atomic.Int64 // counted from its log
}

// instance is one process of the server.
type instance struct {
	process      *os.Process
	ready, ended chan struct{}
	address      string // set before ready
	device       string
	exit         error       // set before ended
	stopping     atomic.Bool // its exit is expected
}

// start does not wait for the server to be ready. The proxy forwards to it as soon as it listens.
func (s *server) start() error {
	// --attached ends the server if this process dies. --max-writers is low, so that the soak reaches it.
	command := exec.Command(s.binary, "serve", "--attached", "--listen", "127.0.0.1:0", "--config", "config.json",
		"--data-dir", "data", "--log-factor", fmt.Sprint(logFactor), "--max-writers", "1024", "--log-format", "json")
	command.Dir = s.dir
	if _, err := command.StdinPipe(); err != nil {
		return err
	}
	log, err := command.StderrPipe()
	if err != nil {
		return err
	}
	if err := command.Start(); err != nil {
		return err
	}
	s.starts.Add(1)
	current := &instance{process: command.Process, ready: make(chan struct{}), ended: make(chan struct{})}
	s.instance = current
	go func() {
		defer close(current.ended)
		for lines := bufio.NewScanner(log); lines.Scan(); {
			s.handleLogLine(current, lines.Text())
		}
		s.proxy.target.Store(nil)
		if current.exit = command.Wait(); !current.stopping.Load() {
			s.fail(fmt.Errorf("the server ended by itself: %s", command.ProcessState))
		}
	}()
	return nil
}

func (s *server) handleLogLine(current *instance, line string) {
	fmt.Fprintln(s.log, line)
	var event struct{ Level, Msg, URL, Device string }
	if json.Unmarshal([]byte(line), &event) != nil || event.Level == "ERROR" {
		s.fail(fmt.Errorf("the server logged: %s", line))
	}
	switch event.Msg {
	case "serving":
		current.address, current.device = strings.TrimPrefix(event.URL, "http://"), event.Device
		s.proxy.target.Store(&current.address)
	case "ready":
		close(current.ready)
	case "took a snapshot":
		s.snapshots.Add(1)
	case "cutting off the log's torn tail":
		s.tornTails.Add(1)
	}
}

func (s *server) awaitReady(ctx context.Context) error {
	return await(ctx, s.instance.ready, "the server to be ready")
}

// stop signals the server and waits for its end.
func (s *server) stop(ctx context.Context, signal os.Signal) error {
	s.instance.stopping.Store(true)
	if err := s.instance.process.Signal(signal); err != nil {
		return err
	}
	if err := await(ctx, s.instance.ended, "the server to end"); err != nil {
		return err
	}
	if signal != os.Kill && s.instance.exit != nil {
		return fmt.Errorf("the server did not shut down cleanly: %w", s.instance.exit)
	}
	return nil
}
