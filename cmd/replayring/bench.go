package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/load"
)

const (
	benchMaxWorkers = 4096
	benchMaxBatch   = 16384
)

type benchCommand struct {
	Workload    string        `default:"control" enum:"control,pixels" help:"control (166 bytes a row) or pixels (two 4x84x84 stacks a row)."`
	Sampler     string        `default:"uniform" enum:"uniform,prioritized" help:"uniform, or prioritized: each sample also updates the last batch's priorities."`
	Capacity    count         `help:"Rows in the table. Default: 1000000 for control (166 MB), 20000 for pixels (1.1 GB)."`
	Writers     uint          `default:"4" help:"Connections that append."`
	WriterRate  float64       `placeholder:"ROWS" help:"Rows a second for each writer. Default: as fast as the server takes them."`
	AppendBatch count         `help:"Rows in an append. Default: 100 for control, 32 for pixels."`
	Trainers    uint          `default:"1" help:"Connections that sample, each as fast as it can."`
	SampleBatch count         `help:"Rows in a sample. Default: 256 for control, 32 for pixels."`
	Duration    time.Duration `default:"10s" help:"How long to measure, once the table is full."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*benchCommand) Help() string {
	return "It makes a table named bench-RANDOM, fills it, measures, and deletes it, also after Ctrl-C. " +
		"Other tables are not touched, but their users share the server with this load. " +
		"Progress goes to standard error. A call's time runs from sending it to having its reply."
}

// Validate is called by kong once the flags are read.
func (c *benchCommand) Validate() error {
	switch {
	case max(c.Writers, c.Trainers) == 0 || max(c.Writers, c.Trainers) > benchMaxWorkers:
		return fmt.Errorf("--writers is %d and --trainers is %d, want one above 0 and neither above %d", c.Writers, c.Trainers, benchMaxWorkers)
	case c.AppendBatch > benchMaxBatch:
		return fmt.Errorf("--append-batch is %d, want at most %d", c.AppendBatch, benchMaxBatch)
	case c.WriterRate < 0 || math.IsNaN(c.WriterRate):
		return fmt.Errorf("--writer-rate is %v, want rows a second, or 0 for no limit", c.WriterRate)
	case c.Duration <= 0:
		return fmt.Errorf("--duration is %s, want a time above zero, such as 30s", c.Duration)
	}
	return nil
}

// Run measures the server until the duration is over or a signal comes. A second signal ends the process at once.
func (c *benchCommand) Run() error { return c.ask(c.measure) }

func (c *benchCommand) measure(ctx context.Context, server *replay.Client) (answer, error) {
	defer runtime.KeepAlive(newBallast())
	signal.Ignore(syscall.SIGPIPE) // if the progress is piped to a reader that exits, the table must still be deleted
	plan := c.plan()
	report, err := load.Run(ctx, server, plan)
	if err != nil {
		return answer{}, err
	}
	return benchSummary(plan, report), nil
}

func (c *benchCommand) plan() load.Plan {
	w := load.Workloads[c.Workload]
	w.Capacity = cmp.Or(int(c.Capacity), w.Capacity)
	w.AppendBatch = cmp.Or(int(c.AppendBatch), w.AppendBatch)
	w.SampleBatch = cmp.Or(int(c.SampleBatch), w.SampleBatch)
	return load.Plan{
		Workload: w, Prioritized: c.Sampler == "prioritized", Duration: c.Duration,
		Writers: int(c.Writers), WriterRate: c.WriterRate, Trainers: int(c.Trainers),
		Filling: func(table string, rows int) {
			fmt.Fprintf(os.Stderr, "filling %s: %d%%\n", table, 100*int64(rows)/int64(w.Capacity))
		},
		Running: func(r load.Report) {
			fmt.Fprintf(os.Stderr, "%.0fs of %s: appending %s rows/s, sampling %s rows/s\n",
				r.Seconds, c.Duration, rounded(r.Append.RowsPerSecond), rounded(r.Sample.RowsPerSecond))
		},
	}
}

func benchSummary(plan load.Plan, report load.Report) answer {
	a := answer{data: report}
	a.add("", "clients", "batch", "calls", "rows/s", "MB/s", "p50 µs", "p90 µs", "p99 µs", "p99.9 µs", "max µs")
	line := func(verb string, clients, batch int, f load.Figures) {
		if clients > 0 {
			a.add(verb, whole(clients), whole(batch), whole(f.Calls), rounded(f.RowsPerSecond), fmt.Sprintf("%.1f", f.BytesPerSecond/1e6),
				rounded(f.P50), rounded(f.P90), rounded(f.P99), rounded(f.P999), rounded(f.Max))
		}
	}
	line("append", plan.Writers, plan.AppendBatch, report.Append)
	line("sample", plan.Trainers, plan.SampleBatch, report.Sample)
	if report.Interrupted {
		a.addf("Interrupted after %.1fs of %s.", report.Seconds, plan.Duration)
	}
	return a
}

func rounded(value float64) string { return whole(int64(math.Round(value))) }
