package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"text/tabwriter"
	"time"
)

// work counts what the ledgers, the proxies and the server's log do not.
type work struct {
	sampled, updated, windows, transitions, rescanned, kills atomic.Int64
}

// workCount is how often something happened, and the least for which the soak has tested it enough.
type workCount struct {
	name         string
	count, least int64
}

func (f workCount) check() error {
	if f.count < f.least {
		return fmt.Errorf("too little work: %s: %d, want %d or more", f.name, f.count, f.least)
	}
	return nil
}

func (s *soak) workCounts() []workCount {
	share := int64(float64(s.rate)*s.duration.Seconds()) / 50 // each kind of work is planned at 5 times this or more
	queue := s.queue.totals()
	return []workCount{
		{"rows through the prioritized ring", s.replay.totals().read, max(10*share, replayCapacity+1)},
		{"  of those, from Kafka", s.broker.rows.Load(), share},
		{"rows through a graph and the ring of windows", s.windows.totals().read, max(share, windowsCapacity+1)},
		{"rows through the queue", queue.read, share},
		{"rows read again after a restart", s.work.rescanned.Load(), replayCapacity},
		{"rows sampled", s.work.sampled.Load(), share / 4},
		{"priorities updated", s.work.updated.Load(), share / 4},
		{"windows sampled", s.work.windows.Load(), share / windowLength},
		{"n-step transitions sampled by a graph", s.work.transitions.Load(), share},
		{"Kafka records sent twice", s.broker.repeats.Load(), 10},
		{"Kafka connections cut", s.broker.proxy.cutRequests.Load() + s.broker.proxy.cutReplies.Load(), 2},
		{"HTTP requests cut", s.server.proxy.cutRequests.Load(), 10},
		{"HTTP replies cut", s.server.proxy.cutReplies.Load(), 10},
		{"snapshots", s.server.snapshots.Load(), 3},
		{"SIGKILLs", s.work.kills.Load(), 3},
		{"torn tails cut off the log", s.server.tornTails.Load(), 0},
	}
}

func (s *soak) printProgress() {
	for sleep(s.loading, min(30*time.Second, s.duration/10)) {
		fmt.Printf("%6v  %d rows checked, %d snapshots, %d kills\n", time.Since(s.began).Round(time.Second),
			s.replay.totals().read+s.windows.totals().read+s.queue.totals().read, s.server.snapshots.Load(), s.work.kills.Load())
	}
}

// summarize prints the counts and the gauges, and returns those that fail their checks.
func (s *soak) summarize() error {
	var faults []error
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer out.Flush()
	fmt.Fprintf(out, "\n%v on %s, seed %d: %d HTTP writers and %d Kafka producers at %d rows/s in all, 4 trainers\n\n",
		s.duration, s.server.instance.device, s.seed, httpWriters, kafkaWriters, s.rate)
	for _, f := range s.workCounts() {
		fmt.Fprintf(out, "%s\t%d\n", f.name, f.count)
		faults = append(faults, f.check())
	}
	steady := time.Duration((steadyTo - steadyFrom) * float64(s.duration))
	fmt.Fprintf(out, "\n%v with no kill, lower quartiles\tquarter 1\t2\t3\t4\tpeak\tallowed rise, 2 to 4\n", steady.Round(time.Second))
	for _, g := range s.gauges {
		faults = append(faults, g.check())
		if !slices.ContainsFunc(g.quarters[:], func(readings []float64) bool { return len(readings) == 0 }) {
			fmt.Fprintf(out, "%s\t%.4g\t%.4g\t%.4g\t%.4g\t%.4g\t%.4g\n", g.name,
				lowerQuartile(g.quarters[0]), lowerQuartile(g.quarters[1]), lowerQuartile(g.quarters[2]), lowerQuartile(g.quarters[3]), slices.Max(slices.Concat(g.quarters[:]...)), g.slack)
		}
	}
	return errors.Join(faults...)
}
