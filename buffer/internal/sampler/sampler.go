// Package sampler chooses the rows of a draw. A sampler sees slots and priorities, never tensors or locks.
//
// To add one, write a file that registers it, and give its kind a line in package schema.
package sampler

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

// Sampler draws from a set of rows. Only Check may be slow, and no method changes the sampler.
type Sampler interface {
	// Validate returns fault.Invalid for parameters that the sampler cannot honour.
	Validate(*Params) error
	// Mass returns the sum of the weights by which rows are drawn, and Least the least positive one.
	// Nothing can be drawn while the mass is 0.
	Mass(Among) float64
	Least() float64
	// Draw makes at least one draw. The mass is positive, and there are enough rows.
	// It uses no more than the first two numbers of key for each, and its results are the same on any number of cores.
	Draw(work *device.Work, p *Params, among Among, key random.Key, into Drawn) error
	// Check compares the sampler with its invariants.
	Check() error
}

// Drawn has a slot for each draw, with its probability and its importance weight. Either of those lists may be empty.
// They are only ever written, since a client may share their memory.
type Drawn struct {
	Slots                  []rows.Slot
	Probabilities, Weights []float32
}

// part returns some of the draws.
func (d Drawn) part(from, to int) Drawn {
	cut := func(values []float32) []float32 { return values[min(from, len(values)):min(to, len(values))] }
	return Drawn{d.Slots[from:to], cut(d.Probabilities), cut(d.Weights)}
}

// Params are the parameters of a sample that concern a sampler.
type Params struct {
	Beta      float64
	Normalize Normalize
	Distinct  bool
	Newest    int // draw among this many of the newest rows; 0 for all
}

// Normalize says what importance weights are relative to.
type Normalize uint8

// The choices.
const (
	ByBatch Normalize = iota
	ByTable
	ByNothing
)

// Among is the drawable rows that one sample chooses among: Count of them, from the rank First on.
type Among struct{ First, Count int }

// Config is what a sampler is made from.
type Config struct {
	Definition *schema.Table
	State      *state.Set
	Drawable   rows.Set
	Priorities *Priorities // nil unless the schema says that the table keeps them
}

// kinds has a constructor for each kind of sampler that the schema accepts.
var kinds = map[string]func(Config) Sampler{}

// New declares a sampler of the definition's kind.
func New(c Config) Sampler { return kinds[c.Definition.Sampler.Kind](c) }

// base is the defaults of a sampler: all rows weigh the same, there is no state, and replace and newest are refused.
type base struct{ Config }

func (b *base) Validate(p *Params) error {
	if p.Distinct || p.Newest > 0 {
		return fault.Invalid.Errorf("replace=false and newest need a uniform table, and this one is %s", b.Definition.Sampler.Kind)
	}
	return nil
}

func (*base) Mass(among Among) float64 { return float64(among.Count) }
func (*base) Least() float64           { return 1 }
func (*base) Check() error             { return nil }
