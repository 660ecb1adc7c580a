package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

const (
	httpWriters, kafkaWriters = 64, 16
	largestAppend             = 32
	longestLife               = 100 // appends
)

// delivery sends rows of one stream until they are acknowledged.
type delivery func(ctx context.Context, c *caller, keys []key) error

// write is an actor that feeds a table until the load stops. Now and then it takes a new stream and name, as after a restart.
func (s *soak) write(ctx context.Context, random *rand.Rand, t *table, deliver delivery) error {
	perRow := float64(time.Second) * (httpWriters + kafkaWriters) / float64(s.rate)
	for s.loading.Err() == nil {
		stream := random.Int64()
		c := &caller{server: s.server, name: fmt.Sprint("actor-", stream)}
		for range 1 + random.IntN(longestLife) {
			n := 1 + random.IntN(largestAppend)
			if !sleep(s.loading, upTo(random, time.Duration(2*float64(n)*perRow))) {
				break
			}
			// Rows must be read before the ring overwrites them.
			if now := t.totals(); now.sent-now.read > windowsCapacity/2 {
				continue
			}
			if err := deliver(ctx, c, t.send(stream, n)); err != nil {
				return fmt.Errorf("writing to %s: %w", t.name, err)
			}
		}
	}
	return nil
}

// replayRows adds what the table replay takes beside the fields.
func replayRows(keys []key) []tensor.Tensor {
	return append(rowsOf(keys), column("_priority", keys, key.priority), column("_stream", keys, func(k key) int64 { return k.stream }))
}

// appendTo delivers by a table's own route, whose reply outlasts a restart.
func (s *soak) appendTo(t *table, columns func([]key) []tensor.Tensor) delivery {
	return func(ctx context.Context, c *caller, keys []key) error {
		reply, err := c.call(ctx, func(ctx context.Context, options ...client.Option) (client.Batch, error) {
			return s.client.Append(ctx, t.name, columns(keys), options...)
		})
		if err == nil {
			_, err = t.acknowledgeReply(reply, keys)
		}
		return err
	}
}

// observe delivers by the graph of that name, whose table and variable must never be out of step.
func (s *soak) observe(ctx context.Context, c *caller, keys []key) error {
	reply, err := c.call(ctx, func(ctx context.Context, options ...client.Option) (client.Batch, error) {
		return s.client.Run(ctx, "observe", rowsOf(keys), options...)
	})
	if errors.Is(err, errReplyLost) {
		return nil
	} else if err != nil {
		return err
	}
	first, err := s.windows.acknowledgeReply(reply, keys)
	if err != nil {
		return err
	}
	return expect(reply, "before", first)
}

func (t *table) acknowledgeReply(reply client.Batch, keys []key) (first int64, err error) {
	ids, err := client.Values[int64](reply, "_id")
	if err != nil {
		return 0, err
	}
	if len(ids) != len(keys) {
		return 0, fmt.Errorf("%d rows got %d ids", len(keys), len(ids))
	}
	t.acknowledge(keys[0].stream, ids)
	return ids[0], nil
}

// expect checks a scalar of a reply.
func expect(reply client.Batch, name string, want int64) error {
	got, err := client.Values[int64](reply, name)
	if err == nil && (len(got) != 1 || got[0] != want) {
		return fmt.Errorf("%s is %v, want %d", name, got, want)
	}
	return err
}
