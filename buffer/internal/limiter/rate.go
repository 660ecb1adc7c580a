package limiter

import (
	"cmp"
	"fmt"
	"math"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Rate is the gate that keeps draws and appended rows in proportion. Rows add to a balance, draws take from it,
// and each side waits while the balance is past the tolerance in its direction. Without a limit it admits everything.
//
// It looks at the balance before a request, never after, so one side can always go on, however large its batches are.
// A transaction may still be refused its draws while the balance holds appends, because of its own changes or of
// another table. The next append is then wanted, and goes through.
type Rate struct {
	minimum *Minimum
	limit   *state.Value[schema.RateLimit] // zero for none
	balance *state.Value[float64]
}

// NewRate declares the gate of a table's rate_limit, which may be nil.
func NewRate(s *state.Set, limit *schema.RateLimit, minimum *Minimum) *Rate {
	return &Rate{minimum, state.NewValue(s, orNone(limit)), state.NewFloat(s, effect.Balance, 0.0)}
}

func orNone(limit *schema.RateLimit) schema.RateLimit { return *cmp.Or(limit, &schema.RateLimit{}) }

// Tune changes the limit, and reports whether the new one differs.
func (g *Rate) Tune(limit *schema.RateLimit) bool {
	was := g.limit.Get()
	g.limit.Set(orNone(limit))
	return g.limit.Get() != was
}

// Reset sets the balance to 0.
func (g *Rate) Reset() { g.balance.Set(0) }

// CopyBalance takes the balance of another table's gate, if that has the same limit.
func (g *Rate) CopyBalance(original *Rate) {
	if g.limit.Get() == original.limit.Get() {
		g.balance.Set(original.balance.Get())
	}
}

// Balance returns the balance, or nil if there is no limit.
func (g *Rate) Balance() *float64 {
	if !g.BlocksWriters() {
		return nil
	}
	return new(g.balance.Get())
}

// BlocksWriters implements Gate.
func (g *Rate) BlocksWriters() bool { return g.limit.Get().Tolerance > 0 }

// Admit implements Gate. It refuses draws that could wait for rows while it holds those rows back.
func (g *Rate) Admit(r Request) (lack string, err error) {
	switch balance, tolerance, minSize := g.balance.Get(), g.limit.Get().Tolerance, g.minimum.size.Get(); {
	case !g.BlocksWriters(), r.Offline:
	case r.Distinct && r.N > max(minSize, 1):
		err = fault.Invalid.Errorf("with a rate limit, replace=false needs n (%d) to be at most min_size (%d)", r.N, minSize)
	case r.Newest && g.minimum.definition.Sequence != nil:
		err = fault.Invalid.Errorf("with a rate limit, a sequence table takes no newest: those rows may hold no window")
	case r.Side == Drawing && balance <= -tolerance:
		lack = fmt.Sprintf("the rate limit holds samples until more rows come: the balance is %v, and must be above %v", balance, -tolerance)
	case r.Side == Appending && balance >= tolerance && g.minimum.Met() && !r.Wanted:
		lack = fmt.Sprintf("the rate limit holds appends until more is sampled: the balance is %v, and must be below %v", balance, tolerance)
	}
	return lack, err
}

// Earns reports whether the next appended row adds to the balance, which it does if min_size rows are drawable.
// It also returns how many of the next n rows, at least one, are sure to get the same answer.
func (g *Rate) Earns(n int) (earns bool, same int) {
	m := g.minimum
	switch spare, sequence := m.drawable.Len()-m.size.Get(), m.definition.Sequence; {
	case !g.BlocksWriters():
		return false, n
	case sequence == nil && spare >= 0: // a row that evicts another takes its place
		return true, n
	case sequence == nil:
		return false, min(n, -spare)
	case spare >= 0: // a row evicts at most one window
		return true, min(n, spare+1)
	default: // and completes at most as many as a window has rows
		return false, min(n, max(1, -spare/sequence.Length))
	}
}

// Appended counts the rows of an append that earn.
func (g *Rate) Appended(n int) {
	if n > 0 {
		g.balance.Set(g.balance.Get() + float64(g.limit.Get().SamplesPerInsert*float64(n))) // the conversion prevents a fused multiply-add
	}
}

// Drew counts draws.
func (g *Rate) Drew(n int) {
	if g.BlocksWriters() {
		g.balance.Set(g.balance.Get() - float64(n))
	}
}

// Check implements Gate.
func (g *Rate) Check() error {
	if balance := g.balance.Get(); math.IsNaN(balance) || math.IsInf(balance, 0) {
		return fmt.Errorf("the balance is %v", balance)
	}
	return nil
}
