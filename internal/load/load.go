// Package load makes a table, loads it with writers and trainers, and measures their calls.
package load

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

const (
	fillBytes     = 512 << 10
	progressEvery = time.Second
	catalogWait   = time.Minute
	callWait      = 10 * time.Second // for a server whose request memory is all in use
)

// Plan says what load to make.
type Plan struct {
	Workload
	Prioritized       bool
	Writers, Trainers int
	// WriterRate is the rows a second of each writer. Zero is as fast as the server takes them.
	WriterRate float64
	Duration   time.Duration
	// Filling is called while the table fills, last with the capacity. Running is called each second after that.
	Filling func(table string, rows int)
	Running func(Report)
}

// Report is what has been measured since the table was full.
type Report struct {
	Seconds     float64 `json:"seconds"`
	Interrupted bool    `json:"interrupted"`
	Append      Figures `json:"append"`
	Sample      Figures `json:"sample"`
}

type generator struct {
	Plan
	server           *client.Client
	table            string
	began            time.Time
	appends, samples meter
}

// Run makes a table, fills it, loads it for the plan's duration and deletes it.
// If ctx ends first, that is no error: the table is deleted and the report covers the time so far.
func Run(ctx context.Context, server *client.Client, plan Plan) (report Report, err error) {
	g := &generator{Plan: plan, server: server, table: "bench-" + strings.ToLower(rand.Text())}
	if err := g.create(ctx); err != nil {
		return report, err
	}
	defer func() { err = errors.Join(err, g.remove(ctx)) }()
	if err = g.fill(ctx); err == nil {
		report, err = g.measure(ctx)
	}
	if report.Interrupted = ctx.Err() != nil; report.Interrupted {
		return report, nil
	}
	return report, err
}

// create ignores the end of ctx: an abandoned request could still make the table, and nothing would delete it.
func (g *generator) create(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), catalogWait)
	defer cancel()
	sampler := "uniform"
	if g.Prioritized {
		sampler = "prioritized"
	}
	definition := map[string]any{"capacity": g.Capacity, "fields": g.fields(), "sampler": map[string]string{"kind": sampler}}
	if _, err := g.server.Define(ctx, client.Table, g.table, definition); err != nil {
		return fmt.Errorf("making the table %s with a capacity of %d: %w", g.table, g.Capacity, err)
	}
	return nil
}

func (g *generator) remove(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), catalogWait)
	defer cancel()
	if err := g.server.Delete(ctx, client.Table, g.table); err != nil && !errors.Is(err, client.NotFound) {
		return fmt.Errorf("the table may be left behind; remove it with DELETE /v1/tables/%s: %w", g.table, err)
	}
	return nil
}

func (g *generator) fill(ctx context.Context) error {
	n := min(max(fillBytes/g.rowBytes(), 1), g.Capacity)
	rows, told := g.rows(n), time.Now()
	for filled := 0; filled < g.Capacity; filled += n {
		if time.Since(told) >= progressEvery {
			g.Filling(g.table, filled)
			told = time.Now()
		}
		batch := rows
		if g.Prioritized {
			batch = append([]tensor.Tensor{randomPriorities(n)}, rows...)
		}
		if _, err := g.server.Append(ctx, g.table, batch, client.Param("timeout", callWait)); err != nil {
			return fmt.Errorf("filling the table: %w", err)
		}
	}
	g.Filling(g.table, g.Capacity)
	return nil
}

func (g *generator) measure(ctx context.Context) (Report, error) {
	rows := g.rows(g.AppendBatch)
	g.began = time.Now()
	timed, cancel := context.WithTimeout(ctx, g.Duration)
	defer cancel()
	group, ctx := errgroup.WithContext(timed)
	for i := range g.Writers {
		group.Go(func() error { return g.write(ctx, i, rows) })
	}
	for range g.Trainers {
		group.Go(func() error { return g.train(ctx) })
	}
	for next := g.began.Add(progressEvery); sleepUntil(ctx, next); next = next.Add(progressEvery) {
		g.Running(g.report())
	}
	report := g.report()
	if err := group.Wait(); err != nil && !errors.Is(err, timed.Err()) {
		return report, err
	}
	return report, nil
}

// write appends in a loop. With a WriterRate, the writers' turns are staggered evenly, and one that falls behind
// catches up without pausing.
func (g *generator) write(ctx context.Context, index int, rows []tensor.Tensor) error {
	for turn := float64(index) / float64(g.Writers); ; turn++ {
		if g.WriterRate > 0 {
			due := min(turn*float64(g.AppendBatch)/g.WriterRate, 2*g.Duration.Seconds())
			if !sleepUntil(ctx, g.began.Add(time.Duration(due*float64(time.Second)))) {
				return nil
			}
		}
		sent := time.Now()
		if _, err := g.server.Append(ctx, g.table, rows, client.Param("timeout", callWait)); err != nil {
			return fmt.Errorf("appending: %w", err)
		}
		g.appends.record(time.Since(sent))
	}
}

// train samples in a tight loop. Each request of a prioritized table carries new priorities for the last batch.
func (g *generator) train(ctx context.Context) error {
	var update []tensor.Tensor
	for {
		sent := time.Now()
		batch, err := g.server.UpdateAndSample(ctx, g.table, update, g.SampleBatch, client.Param("timeout", callWait))
		if err != nil {
			return fmt.Errorf("sampling: %w", err)
		}
		g.samples.record(time.Since(sent))
		if g.Prioritized {
			ids, err := client.Values[int64](batch, "_id")
			if err != nil {
				return fmt.Errorf("sampling: %w", err)
			}
			update = []tensor.Tensor{client.Tensor("_id", ids, len(ids)), randomPriorities(len(ids))}
		}
	}
}

func (g *generator) report() Report {
	elapsed := time.Since(g.began)
	return Report{
		Seconds: elapsed.Seconds(),
		Append:  g.appends.figures(g.AppendBatch, g.rowBytes(), elapsed),
		Sample:  g.samples.figures(g.SampleBatch, g.rowBytes(), elapsed),
	}
}

// sleepUntil reports false if ctx has ended.
func sleepUntil(ctx context.Context, moment time.Time) bool {
	select {
	case <-ctx.Done():
	case <-time.After(time.Until(moment)):
	}
	return ctx.Err() == nil
}
