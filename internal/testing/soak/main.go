// Soak drives a server on loopback with writers, trainers and Kafka, through snapshots, cut connections and kills.
// It fails if a row is torn, lost or repeated, if the server's resources grow, or if too little work was done.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
)

type settings struct {
	binary   string
	duration time.Duration
	rate     int
	seed     uint64
	sessions bool
}

func main() {
	var s settings
	flag.StringVar(&s.binary, "server", "bin/replayring", "the server's binary")
	flag.DurationVar(&s.duration, "duration", 20*time.Minute, "how long the load lasts")
	flag.IntVar(&s.rate, "rate", 5000, "rows a second, of all writers together")
	flag.Uint64Var(&s.seed, "seed", 0, "decides the rows and the faults, but not how they interleave")
	flag.BoolVar(&s.sessions, "sessions", false, "send tensors in sessions over TCP")
	flag.Parse()
	if err := s.soakInTemporaryDirectory(); err != nil {
		fmt.Printf("\nFAIL with seed %d: %v\n", s.seed, err)
		os.Exit(1)
	}
	fmt.Println("\nPASS: every row was whole and came exactly once, and nothing grew")
}

func (s settings) soakInTemporaryDirectory() (err error) {
	if s.duration <= 0 || s.rate <= 0 || flag.NArg() > 0 {
		return errors.New("want a positive -duration and -rate, and no other arguments")
	}
	if s.binary, err = filepath.Abs(s.binary); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "replayring-soak-")
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := soakIn(ctx, s, dir); err != nil {
		return fmt.Errorf("%w\nThe server's log and data are kept in %s", err, dir)
	}
	return os.RemoveAll(dir)
}
