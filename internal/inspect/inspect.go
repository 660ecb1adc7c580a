// Package inspect is what the engine and the store show to monitoring. Looking changes nothing.
package inspect

import (
	"context"
	"time"
)

// Table is a table while its lock is held for reading. Results may be kept afterwards.
type Table interface {
	Epoch() string
	Counts() Counts
	// Ages returns the age of one draw from each recent sample: how many rows had been appended after it.
	Ages() []float64
	// Priorities returns those of at most n rows that a draw can start at, spread over the table,
	// or nil if it keeps none.
	Priorities(n int) []float64
	// Episodes returns nil unless the table has episodes that can end.
	Episodes() *Episodes
}

// Counts are a table's counters. It holds the ids from Oldest up to Appended, less any that were removed or evicted.
type Counts struct{ Oldest, Appended, Sampled int64 }

// Episodes are those that have ended since the table was made or the server started.
type Episodes struct {
	// Latest are the last few whole ones, oldest first.
	Latest []Episode `json:"episodes"`
	Whole  int64     `json:"whole_episodes"`
	// Missed counts those of which only a part may have been seen.
	Missed int64 `json:"missed_episodes"`
}

// Episode is a whole episode.
type Episode struct {
	LastID int64 `json:"last_id"`
	Length int64 `json:"length"`
	// Return is undiscounted. It is null if it is not finite, or if the table has no reward.
	Return *float64 `json:"return"`
}

// Waiter is a request that is waiting.
type Waiter struct {
	Kind    string  `json:"kind"`
	Name    string  `json:"name"`
	Verb    string  `json:"verb"`
	Client  string  `json:"client"`
	Writer  string  `json:"writer"`
	Seconds float64 `json:"seconds"`
	Reason  string  `json:"reason"` // why it cannot go now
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
