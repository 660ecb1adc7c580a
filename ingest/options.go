package ingest

import (
	"log/slog"
	"time"

	"github.com/replayring/replayring/tensor"
)

// Options apply to all sources. A zero field takes its default.
type Options struct {
	Logger  *slog.Logger
	MaxBody int // the largest value of a record; 256 MiB by default
	Limits  tensor.Limits
	// HasDataDir says that the tables and the offsets outlast the process.
	HasDataDir bool
	// CheckOnly has New check the sources and start none, so no broker is contacted.
	CheckOnly bool

	timing timing
	bounds bounds
}

// timing holds a source's intervals and timeouts, which tests shorten.
type timing struct {
	watch     time.Duration // between checks for new partitions
	heartbeat time.Duration // between heartbeats
	commit    time.Duration // between commits of offsets
	session   time.Duration // without a heartbeat, before the coordinator drops a member
	handoff   time.Duration // for the last commit before partitions are given up
	grace     time.Duration // for which routine errors cause no warning
}

var defaultTiming = timing{
	watch: time.Second, heartbeat: time.Second, commit: time.Second, session: 30 * time.Second, handoff: 10 * time.Second,
	grace: 15 * time.Second, // Kafka takes 9 seconds to replace a leader that has died
}

// bounds limit what a source remembers. Tests lower them.
type bounds struct {
	streams    int // one that has been forgotten is new, and so gets a gap
	sparePages int // of holes in a partition, beyond two for each writer
}

var defaultBounds = bounds{streams: 1 << 17, sparePages: 2048}
