// Package limiter has the gates that hold a table's requests back: min_size, the rate limit, and a queue's room.
package limiter

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/schema"
)

// Side is a kind of request that can be held back.
type Side uint8

// The sides. Gates see only the first two.
const (
	Drawing Side = iota
	Appending
	Opening   // of groups
	Consuming // by a consumer

	Sides // how many there are
)

// Request is what a gate is asked to let through.
type Request struct {
	Side Side
	N    int // draws or rows
	// Distinct says that the draws need N different rows, and Newest that they choose among the newest.
	Distinct, Newest bool
	// Rival is how many committed rows the first waiting sample needs, if this append would wait first in its
	// own line. Otherwise it is 0.
	Rival int
	// Wanted says that a sample was refused as things stand, and that this append may be what it lacks.
	Wanted bool
	// Offline says that the rows pass the table's rate limit by.
	Offline bool
}

// Gate may hold a request back. Gates change nothing when they admit one.
type Gate interface {
	// Admit says what a request lacks, or "" if it may go. An error means that waiting would not help.
	Admit(Request) (lack string, err error)
	// BlocksWriters reports whether appends may have to wait for draws. Draws then change the table,
	// and each side is served in the order of its arrival.
	BlocksWriters() bool
	// Check compares the gate with its invariants.
	Check() error
}

// Minimum is the gate that holds draws back until there is enough to draw from.
type Minimum struct {
	definition *schema.Table
	size       *state.Value[int]
	drawable   rows.Set
	hasMass    func() bool
}

// NewMinimum declares the gate of a table's min_size. The table's sampler says whether any row has a mass.
func NewMinimum(s *state.Set, definition *schema.Table, drawable rows.Set, hasMass func() bool) *Minimum {
	return &Minimum{definition, state.NewValue(s, definition.MinSize), drawable, hasMass}
}

// Tune changes min_size.
func (m *Minimum) Tune(size int) { m.size.Set(size) }

// Met reports whether the table is ready: whether this gate admits a single draw.
func (m *Minimum) Met() bool { return m.drawable.Len() >= m.Need(Request{}) && m.hasMass() }

// Need returns how many drawable rows a request's draws need.
func (m *Minimum) Need(r Request) int {
	if r.Distinct {
		return max(m.size.Get(), 1, r.N)
	}
	return max(m.size.Get(), 1)
}

// Admit implements Gate.
func (m *Minimum) Admit(r Request) (lack string, err error) {
	switch ready := m.drawable.Len(); {
	case r.Side != Drawing:
	case ready < m.Need(r):
		lack = fmt.Sprintf("%d of %d %s needed are ready", ready, m.Need(r), m.definition.Unit())
	case !m.hasMass():
		lack = fmt.Sprintf("all %d %s have a priority of 0", ready, m.definition.Unit())
	}
	return lack, nil
}

// BlocksWriters implements Gate.
func (*Minimum) BlocksWriters() bool { return false }

// Check implements Gate.
func (m *Minimum) Check() error {
	if most := m.definition.MostReady(); m.size.Get() > most {
		return fmt.Errorf("min_size is %d, and at most %d can be ready", m.size.Get(), most)
	}
	return nil
}
