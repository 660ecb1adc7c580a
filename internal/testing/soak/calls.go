package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/replayring/replayring/client"
)

// hangTimeout is how long anything may take before it counts as a hang.
const hangTimeout = 2 * time.Minute

// errReplyLost means that a change was applied, but the server was killed before its reply arrived.
var errReplyLost = errors.New("the reply was lost in a kill")

// caller makes one call at a time under a writer's name.
type caller struct {
	server *server
	name   string
	seq    int
}

// clientMethod is the form of the client's Append, Sample, Update and Run.
type clientMethod[Input any] func(ctx context.Context, name string, input Input, options ...client.Option) (client.Batch, error)

// call makes c's next request. It repeats it under the same seq while its table is not ready, and the client itself
// repeats it after a lost connection.
func call[Input any](ctx context.Context, c *caller, method clientMethod[Input], name string, input Input) (client.Batch, error) {
	ctx, cancel := context.WithTimeout(ctx, hangTimeout)
	defer cancel()
	seq := c.seq // from 0 and by one, or a restarted server would take it for a rewind
	c.seq++
	starts := c.server.starts.Load()
	for {
		batch, err := method(ctx, name, input, client.Param("writer", c.name), client.Param("seq", seq), client.Param("timeout", time.Second))
		switch {
		case err == nil:
			return batch, nil
		case errors.Is(err, client.AlreadyApplied) && c.server.starts.Load() != starts:
			return batch, errReplyLost
		case !errors.Is(err, client.NotReady):
			return batch, fmt.Errorf("seq %d of writer %s: %w", seq, c.name, err)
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

// randomDuration returns an evenly drawn duration.
func randomDuration(random *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(random.Float64() * float64(most))
}

func await(ctx context.Context, event <-chan struct{}, what string) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(hangTimeout):
		return fmt.Errorf("waited %v for %s", hangTimeout, what)
	}
}
