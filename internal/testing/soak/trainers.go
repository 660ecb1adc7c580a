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

// train repeats a step until the load stops. It draws about as many rows as the writers send.
func (s *soak) train(ctx context.Context, random *rand.Rand, name string, step func(context.Context, *caller) error) error {
	c := &caller{server: s.server, name: name}
	for sleep(s.loading, randomDuration(random, 2*batchSize*3*time.Second/time.Duration(s.rate))) {
		if err := step(ctx, c); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// sample draws a batch and checks it.
func (s *soak) sample(ctx context.Context, c *caller, t *table, n int, check func(client.Batch) ([]row, error)) ([]row, error) {
	batch, err := call(ctx, c, s.client.Sample, t.name, n)
	if err != nil {
		return nil, err
	}
	return t.verify(batch, check)
}

// priorities is the one trainer that sets priorities, so it knows what each must be.
type priorities struct {
	*soak
	random *rand.Rand
	set    [replayCapacity]struct {
		row
		priority float32
	}
}

// step samples, and updates those rows and one from long ago, which may have been overwritten.
func (p *priorities) step(ctx context.Context, c *caller) error {
	rows, err := p.sample(ctx, c, p.replay, batchSize, checkRows)
	if err != nil {
		return err
	}
	p.work.sampled.Add(batchSize)
	if old := p.set[p.random.IntN(replayCapacity)]; old.priority > 0 {
		rows = append(rows, old.row)
	}
	ids, values, before := make([]int64, len(rows)), make([]float32, len(rows)), make([]float32, len(rows))
	for i, r := range rows {
		ids[i], values[i], before[i] = r.id, 0.01+p.random.Float32(), r.priority()
		if last := p.set[r.id%replayCapacity]; last.row == r {
			before[i] = last.priority
		}
	}
	update := []tensor.Tensor{client.Tensor("_id", ids, len(ids)), client.Tensor("_priority", values, len(ids))}
	reply, err := call(ctx, c, p.client.Update, p.replay.name, update)
	if err == nil {
		err = p.checkUpdate(reply, rows, before)
	}
	if err != nil && !errors.Is(err, errReplyLost) {
		return err
	}
	for i, r := range rows {
		if last := &p.set[r.id%replayCapacity]; r.id >= last.id {
			last.row, last.priority = r, values[i]
		}
	}
	return nil
}

func (p *priorities) checkUpdate(reply client.Batch, rows []row, before []float32) error {
	found, err := client.Values[bool](reply, "_found")
	if err != nil {
		return err
	}
	sent := p.replay.totals().sent
	for i, r := range rows {
		switch {
		case found[i]:
			p.work.updated.Add(1)
		case r.id >= sent-replayCapacity:
			return fmt.Errorf("an update did not find id %d, with only %d rows sent", r.id, sent)
		default:
			before[i] = 0
		}
	}
	return compare(reply, rows, []tensor.Tensor{client.Tensor("_priority", before, len(rows))})
}

func (s *soak) sampleWindows(ctx context.Context, c *caller) error {
	const n = batchSize / windowLength
	_, err := s.sample(ctx, c, s.windows, n, checkWindows)
	s.work.windows.Add(n)
	return err
}

// learn runs the graph "learn", and checks that its counter has counted each run exactly once.
func (s *soak) learn(ctx context.Context, c *caller) error {
	reply, err := call(ctx, c, s.client.Run, "learn", nil)
	if errors.Is(err, errReplyLost) {
		return nil
	} else if err != nil {
		return err
	}
	if _, err := s.replay.verify(reply, checkTransitions); err != nil {
		return err
	}
	s.work.transitions.Add(batchSize)
	return expect(reply, "runs", int64(c.seq))
}

// drainQueue takes every row from the queue. It rests now and then, so that the queue fills and its writers wait.
func (s *soak) drainQueue(ctx context.Context, random *rand.Rand) error {
	c := &caller{server: s.server, name: "consumer"}
	for sleep(ctx, 20*time.Millisecond) {
		finished := s.written.Load()
		now := s.queue.totals()
		n := min(now.sent-now.read, 1+random.Int64N(queueCapacity-largestAppend))
		if n == 0 && finished {
			return nil
		} else if n == 0 {
			continue
		}
		rows, err := s.sample(ctx, c, s.queue, int(n), checkRows)
		if err == nil {
			err = s.queue.addRead(rows)
		}
		if err != nil {
			return fmt.Errorf("taking from the queue: %w", err)
		}
		if random.IntN(200) == 0 {
			sleep(s.loading, randomDuration(random, 2*time.Second))
		}
	}
	return ctx.Err()
}
