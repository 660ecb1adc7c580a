package main

import (
	"context"
	"math/rand/v2"
	"os"
	"time"
)

// The run has kills, then a calm stretch in one process, where a leak can show, then kills again.
// These are the calm's bounds, as shares of the run.
const calmFrom, calmTo = 0.3, 0.9

func (s *soak) progress() float64 { return float64(time.Since(s.began)) / float64(s.duration) }

// calmQuarter is the present quarter of the calm, 0 to 3, or a number outside those.
func (s *soak) calmQuarter() float64 { return 4 * (s.progress() - calmFrom) / (calmTo - calmFrom) }

// disturb kills the server, or measures it during the calm, until the load stops.
func (s *soak) disturb(ctx context.Context, random *rand.Rand) error {
	for s.loading.Err() == nil {
		var err error
		if quarter := s.calmQuarter(); quarter >= 0 && quarter < 4 {
			err = s.measure(ctx, int(quarter))
			sleep(s.loading, min(time.Second, s.duration/200))
		} else if sleep(s.loading, upTo(random, min(12*time.Second, s.duration/10))) {
			err = s.kill(ctx, random)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// kill restarts the server. A third of the kills come just after a snapshot was asked for, and some during a start.
func (s *soak) kill(ctx context.Context, random *rand.Rand) error {
	if random.IntN(3) == 0 {
		select {
		case s.snapshotNow <- struct{}{}:
			sleep(ctx, upTo(random, 100*time.Millisecond))
		default: // one is under way
		}
	}
	for {
		if err := s.restart(ctx, os.Kill); err != nil {
			return err
		}
		s.work.kills.Add(1)
		if random.IntN(5) > 0 {
			return s.server.awaitReady(ctx)
		}
		sleep(ctx, upTo(random, 300*time.Millisecond))
	}
}

func (s *soak) restart(ctx context.Context, signal os.Signal) error {
	if err := s.server.stop(ctx, signal); err != nil {
		return err
	}
	return s.server.start()
}

// snapshot asks for snapshots, except in the calm's third quarter, which is left to the automatic ones.
func (s *soak) snapshot(ctx context.Context, random *rand.Rand) error {
	for {
		select {
		case <-s.loading.Done():
			return nil
		case <-s.snapshotNow:
		case <-time.After(upTo(random, min(20*time.Second, s.duration/15))):
		}
		s.broker.cluster.ApplyRetention()
		if int(s.calmQuarter()) == 2 {
			continue
		}
		if _, err := s.client.Snapshot(ctx); err != nil {
			return err
		}
	}
}
