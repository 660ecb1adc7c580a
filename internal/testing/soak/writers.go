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
	maxAppendsPerStream       = 100
)

// delivery sends rows of one stream until they are acknowledged.
type delivery func(ctx context.Context, c *caller, keys []key) error

// write feeds a table until the load stops. Now and then it takes a new stream and name, as a restarted actor does.
func (s *soak) write(ctx context.Context, random *rand.Rand, t *table, deliver delivery) error {
	perRow := float64(time.Second) * (httpWriters + kafkaWriters) / float64(s.rate)
	for s.loading.Err() == nil {
		stream := random.Int64()
		c := &caller{server: s.server, name: fmt.Sprint("actor-", stream)}
		for range 1 + random.IntN(maxAppendsPerStream) {
			n := 1 + random.IntN(largestAppend)
			if !sleep(s.loading, randomDuration(random, time.Duration(2*float64(n)*perRow))) {
				break
			}
			// Pause while the audit is far behind, or the ring would overwrite rows before they are checked.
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

// replayRows returns the fields, with the priorities and streams that the table "replay" also takes.
func replayRows(keys []key) []tensor.Tensor {
	return append(rowsOf(keys), column("_priority", keys, key.priority), column("_stream", keys, func(k key) int64 { return k.stream }))
}

// appendTo delivers by the table's append route. A repeated append gets its ids even after a restart.
func (s *soak) appendTo(t *table, columns func([]key) []tensor.Tensor) delivery {
	return func(ctx context.Context, c *caller, keys []key) error {
		reply, err := call(ctx, c, s.client.Append, t.name, columns(keys))
		if err == nil {
			_, err = t.acknowledgeReply(reply, keys)
		}
		return err
	}
}

// observe delivers by the graph "observe", and checks that its counter matches the ids that its table gives.
func (s *soak) observe(ctx context.Context, c *caller, keys []key) error {
	reply, err := call(ctx, c, s.client.Run, "observe", rowsOf(keys))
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
