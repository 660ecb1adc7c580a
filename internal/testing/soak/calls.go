package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/replayring/replayring/client"
)

// patience is how long anything may take before it counts as a hang.
const patience = 2 * time.Minute

// errReplyLost is a change that was applied by a server that was killed before its reply arrived.
var errReplyLost = errors.New("the reply was lost in a kill")

// caller makes one call at a time under a writer's name.
type caller struct {
	server *server
	name   string
	seq    int
}

// call repeats a request, under one seq, until its table is ready. The client repeats it after a lost connection.
func (c *caller) call(ctx context.Context, request func(context.Context, ...client.Option) (client.Batch, error)) (client.Batch, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c.seq++
	starts := c.server.starts.Load()
	for {
		batch, err := request(ctx, client.Param("writer", c.name), client.Param("seq", c.seq), client.Param("timeout", time.Second))
		switch {
		case err == nil:
			return batch, nil
		case errors.Is(err, client.AlreadyApplied) && c.server.starts.Load() != starts:
			return batch, errReplyLost
		case !errors.Is(err, client.NotReady):
			return batch, fmt.Errorf("seq %d of writer %s: %w", c.seq, c.name, err)
		}
	}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// upTo returns an evenly drawn duration.
func upTo(random *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(random.Float64() * float64(most))
}

func await(ctx context.Context, event <-chan struct{}, what string) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(patience):
		return fmt.Errorf("waited %v for %s", patience, what)
	}
}
