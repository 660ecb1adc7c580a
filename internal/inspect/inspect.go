// Package inspect is what the engine and the store show to monitoring. Looking changes nothing.
package inspect

import (
	"context"
	"time"

	"github.com/replayring/replayring/internal/schema"
)

// Table is a table while its lock is held for reading. Results may be kept afterwards.
type Table interface {
	Epoch() string
	// Definition must not be changed. Its min_size and rate_limit may be out of date.
	Definition() *schema.Table
	Counts() Counts
	// Ages returns the age of one draw from each recent sample: how many rows had been appended after it.
	Ages() []float64
	// Priorities returns those of at most n rows that a draw can start at, spread over the table,
	// or nil if it keeps none.
	Priorities(n int) []float64
	// Steps returns at most n of the rows that a table with episodes holds, from an id on.
	Steps(from int64, n int) ([]Step, error)
}

// Counts are a table's counters. It holds the ids from Oldest up to Appended, less any that were removed.
type Counts struct{ Oldest, Appended, Sampled int64 }

// Step is what one row means to its episode.
type Step struct {
	ID, Stream int64
	Reward     float64 // the sum of its elements
	Unlinked   bool    // it continues no earlier row
	Cut        bool    // the row that it continued has been removed
	Ends       bool
}

// Waiter is a request that is waiting.
type Waiter struct {
	Kind    string  `json:"kind"`
	Name    string  `json:"name"`
	Verb    string  `json:"verb"`
	Client  string  `json:"client"`
	Writer  string  `json:"writer"`
	Seconds float64 `json:"seconds"`
	Reason  string  `json:"reason"` // why its last attempt could not go
}

// Store is the state of a data directory. Counts start with the process.
type Store struct {
	LogBytes          int64 // what a restart would replay
	Unsynced          time.Duration
	Snapshots, Failed int64
	SnapshotBytes     int64
	SnapshotTook      time.Duration
}

type clientKey struct{}

// WithClient names whoever makes the runs of a context, for the list of waiters.
func WithClient(ctx context.Context, client string) context.Context {
	return context.WithValue(ctx, clientKey{}, client)
}

// Client returns the name that WithClient gave, or "".
func Client(ctx context.Context) string {
	client, _ := ctx.Value(clientKey{}).(string)
	return client
}
