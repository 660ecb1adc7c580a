// Package consumer keeps a consumer's progress: which units it has finished, which are leased, and which comes next.
//
// A unit is a row, the window that starts at a row, or a group. This package sees only their slots and their [Standing].
// No method but Rebuild and Check takes longer for a larger table than a logarithm does.
package consumer

import (
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

// ColumnPrefix and a consumer's name are the name under which its progress with each unit is stored.
const ColumnPrefix = "_consumer."

// Standing is what the table says of a unit's slot.
type Standing struct {
	Exists   bool
	Lacks    bool  // a field that the consumer needs
	ID       int64 // of the row or the group
	Priority float32
}

// Status is where a unit stands with a consumer.
type Status uint8

// The statuses.
const (
	Absent Status = iota
	Lacking
	Available
	Leased
	Finished // or skipped, after too many attempts

	statuses
)

// progress is what is stored of a unit.
type progress struct {
	// lease is positive while it runs. Once it has expired it is negated, and its holder may still use it.
	lease    int64
	passes   int32 // finished
	failures int32 // since the last finished pass
}

// Totals counts units over a table's whole life. It is stored.
type Totals struct{ Finished, Expired int64 }

// Config is what a consumer is made from.
type Config struct {
	Name       string
	Definition schema.Consumer
	State      *state.Set
	Units      *state.Domain
	Standing   func(unit rows.Slot) Standing
	Now        func() time.Duration
}

// Consumer is one consumer of a table. The table calls Added for each new unit, and Review whenever a Standing has changed.
type Consumer struct {
	Config
	progress *state.Array[progress]
	totals   *state.Cell[Totals]

	// These are not stored.
	status    *state.Array[Status]
	counts    *state.Value[[statuses]int]
	queue     *rows.Tournament // of the available units
	deadlines *rows.Tournament // of the leased ones; nil without leases
}

// New declares a consumer that has finished nothing.
func New(config Config) *Consumer {
	s, units := config.State, config.Units
	c := &Consumer{
		Config: config, progress: state.NewArray[progress](units, ColumnPrefix+config.Name), totals: state.NewCell[Totals](s, "_consumed."+config.Name),
		status: state.NewArray[Status](units, ""), counts: state.NewValue(s, [statuses]int{Absent: units.Len()}), queue: rows.NewTournament(s, units),
	}
	if c.Leases() {
		c.deadlines = rows.NewTournament(s, units)
	}
	return c
}

// Leases reports whether a unit is finished by an ack, and not by being given out.
func (c *Consumer) Leases() bool { return c.Definition.Lease > 0 }

// Status returns a unit's status.
func (c *Consumer) Status(unit rows.Slot) Status { return c.status.At(unit) }

// Count returns how many units have a status.
func (c *Consumer) Count(status Status) int { return c.counts.Get()[status] }

// Gained returns by how many the transaction has raised that count.
func (c *Consumer) Gained(status Status) int { return c.Count(status) - c.counts.Committed()[status] }

// Unfinished returns how many units are lacking, available or leased.
func (c *Consumer) Unfinished() int { return c.Count(Lacking) + c.Count(Available) + c.Count(Leased) }

// Totals returns the counts over the table's life.
func (c *Consumer) Totals() Totals { return c.totals.Get() }

// IsDone reports whether the consumer wants no more of a unit. Unlike Status, it needs no Review.
func (c *Consumer) IsDone(unit rows.Slot) bool {
	p := c.progress.At(unit)
	return p.lease <= 0 && (int(p.passes) >= *c.Definition.Passes || c.isExhausted(p))
}

func (c *Consumer) isExhausted(p progress) bool {
	return c.Leases() && int(p.failures) >= *c.Definition.Attempts
}

// IsSuspect reports whether a unit has failed, and one more failure would use up its attempts.
func (c *Consumer) IsSuspect(unit rows.Slot) bool {
	if !c.Leases() {
		return false
	}
	failures := int(c.progress.At(unit).failures)
	return failures > 0 && failures == *c.Definition.Attempts-1
}

// AllAvailable yields the available units.
func (c *Consumer) AllAvailable(yield func(rows.Slot) bool) { c.queue.All(yield) }

// Added forgets what was done with the units that some slots held before. Review must follow.
func (c *Consumer) Added(units []rows.Slot) {
	all := c.progress.Edit(units)
	for _, unit := range units {
		all[unit] = progress{}
	}
}

// Review brings a unit's status and its place in the order up to date.
func (c *Consumer) Review(unit rows.Slot) { c.place(unit, c.Standing(unit)) }

// Removed is Review for a unit that is about to go.
func (c *Consumer) Removed(unit rows.Slot) { c.place(unit, Standing{}) }

func (c *Consumer) place(unit rows.Slot, standing Standing) {
	status, rank := c.judge(unit, standing)
	if was := c.status.At(unit); was != status {
		counts := c.counts.Get()
		counts[was]--
		counts[status]++
		c.counts.Set(counts)
		c.status.Set(unit, status)
	}
	switch c.queue.Set(unit, rank); {
	case c.deadlines == nil:
	case status != Leased:
		c.deadlines.Set(unit, rows.Rank{})
	case c.deadlines.Rank(unit) == rows.Rank{}:
		c.startClock(unit, c.Now())
	}
}

// judge returns the status that a unit should have, and its rank in the queue.
func (c *Consumer) judge(unit rows.Slot, standing Standing) (Status, rows.Rank) {
	p := c.progress.At(unit)
	switch {
	case !standing.Exists:
		return Absent, rows.Rank{}
	case p.lease > 0:
		return Leased, rows.Rank{}
	case c.IsDone(unit):
		return Finished, rows.Rank{}
	case standing.Lacks:
		return Lacking, rows.Rank{}
	}
	rank := rows.Rank{Major: uint64(^uint32(p.passes)) << 32, Minor: ^uint64(standing.ID)}
	switch c.Definition.Order {
	case schema.Newest:
		rank.Minor = uint64(standing.ID)
	case schema.Random:
		rank.Minor = 0 // all tie, and Next draws among them
	case schema.ByPriority:
		rank.Major |= uint64(math.Float32bits(standing.Priority) &^ (1 << 31)) // a priority is not negative, but may be -0
	}
	return Available, rank
}

// Next returns the unit that comes next, or None. The random order uses one number of key.
func (c *Consumer) Next(key random.Key, number int) rows.Slot {
	_, ties := c.queue.Best()
	if ties == 0 {
		return rows.None
	}
	return c.queue.Winner(int(key.Below(number, ties)))
}

// SetAside keeps Next from returning a unit again, so that a batch has it once. Give or Review must follow, or an undo.
func (c *Consumer) SetAside(unit rows.Slot) { c.queue.Set(unit, rows.Rank{}) }

// Give gives out units that have been set aside. It leases them under a positive number, or else finishes a pass of each.
func (c *Consumer) Give(units []rows.Slot, lease int64) {
	now := c.Now()
	for _, unit := range units {
		if c.Leases() {
			c.lease(unit, lease, now)
		} else {
			c.Finish(unit)
		}
	}
}

// Finish ends a pass of a unit.
func (c *Consumer) Finish(unit rows.Slot) {
	passes := c.progress.At(unit).passes + 1
	if c.progress.Set(unit, progress{passes: passes}); int(passes) >= *c.Definition.Passes {
		totals := c.totals.Get()
		totals.Finished = min(totals.Finished+1, rows.MostCounted)
		c.totals.Set(totals)
	}
	c.Review(unit)
}

// Rebuild implements rows.Keeper. Each lease's time starts again.
func (c *Consumer) Rebuild() error {
	if totals := c.totals.Get(); min(totals.Finished, totals.Expired) < 0 || max(totals.Finished, totals.Expired) > rows.MostCounted {
		return fault.Malformed.Errorf("consumer %q has the totals %v", c.Name, totals)
	}
	for unit := range rows.Slot(c.Units.Len()) {
		p, standing := c.progress.At(unit), c.Standing(unit)
		if standing.Exists && (min(p.passes, p.failures) < 0 || p.lease != 0 && (!c.Leases() || p.passes == math.MaxInt32)) {
			return fault.Malformed.Errorf("consumer %q has made %d passes and %d attempts at unit %d, under the lease %d",
				c.Name, p.passes, p.failures, standing.ID, p.lease)
		}
		c.place(unit, standing)
	}
	return nil
}

// Check implements rows.Keeper.
func (c *Consumer) Check() error {
	var counts [statuses]int
	for unit := range rows.Slot(c.Units.Len()) {
		status, rank := c.judge(unit, c.Standing(unit))
		isTimed := c.Leases() && c.deadlines.Rank(unit) != rows.Rank{}
		if status != c.status.At(unit) || rank != c.queue.Rank(unit) || isTimed != (status == Leased) {
			return fmt.Errorf("consumer %q has slot %d at status %d and rank %v, want %d and %v", c.Name, unit, c.status.At(unit), c.queue.Rank(unit), status, rank)
		}
		counts[status]++
	}
	if counts != c.counts.Get() {
		return fmt.Errorf("consumer %q counts %v, want %v", c.Name, c.counts.Get(), counts)
	}
	if c.Leases() {
		return errors.Join(c.queue.Check(), c.deadlines.Check())
	}
	return c.queue.Check()
}
