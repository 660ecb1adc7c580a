package main

import (
	"context"
	"math/rand/v2"
	"os"
	"time"
)

// The soak has kills, then a steady phase in which one process runs long enough for a leak to show, then kills again.
// These are the bounds of the steady phase, as fractions of the duration.
const steadyFrom, steadyTo = 0.3, 0.9

func (s *soak) progress() float64 { return float64(time.Since(s.began)) / float64(s.duration) }

// steadyQuarter goes from 0 to 4 through the steady phase. It is negative before it, and above 4 after it.
func (s *soak) steadyQuarter() float64 {
	return 4 * (s.progress() - steadyFrom) / (steadyTo - steadyFrom)
}

// killOrMeasure kills the server now and then until the load stops. In the steady phase it takes readings instead.
func (s *soak) killOrMeasure(ctx context.Context, random *rand.Rand) error {
	for s.loading.Err() == nil {
		var err error
		if quarter := s.steadyQuarter(); quarter >= 0 && quarter < 4 {
			err = s.measure(ctx, int(quarter))
			sleep(s.loading, min(time.Second, s.duration/200))
		} else if sleep(s.loading, randomDuration(random, min(12*time.Second, s.duration/10))) {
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
			sleep(ctx, randomDuration(random, 100*time.Millisecond))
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
		sleep(ctx, randomDuration(random, 300*time.Millisecond))
	}
}

func (s *soak) restart(ctx context.Context, signal os.Signal) error {
	if err := s.server.stop(ctx, signal); err != nil {
		return err
	}
	return s.server.start()
}

// snapshot requests snapshots, except in the steady phase's third quarter, which tests the automatic ones.
func (s *soak) snapshot(ctx context.Context, random *rand.Rand) error {
	for {
		select {
		case <-s.loading.Done():
			return nil
		case <-s.snapshotNow:
		case <-time.After(randomDuration(random, min(20*time.Second, s.duration/15))):
		}
		s.broker.cluster.ApplyRetention()
		if int(s.steadyQuarter()) == 2 {
			continue
		}
		if _, err := s.client.Snapshot(ctx); err != nil {
			return err
		}
	}
}
