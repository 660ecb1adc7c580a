package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/random"
)

// This file has what a draw from several tables needs to know of each one's sample.

// The ops of which a mix is made.
var (
	Sample = sample
	Update = update
)

// The columns of _priority and _discount, and the first that differs from table to table.
const (
	PriorityColumn = column.Priority
	DiscountColumn = column.Discount
	FirstField     = column.FirstField
)

// GPU returns the device that holds the table's rows, or nil for the host.
func (t *Table) GPU() device.Device { return t.storage.GPU() }

// Declare is Infer for a call with real inputs, which is about to be made.
func (tx *Tx) Declare(t *Table, c *Call) error {
	c.tx, c.work, c.table = nil, tx.Work, t
	return c.perform()
}

// Draws returns a sample's n.
func (p *Params) Draws() int { return p.n }

// Discount returns a sample's gamma, and whether it has n_step.
func (p *Params) Discount() (gamma float64, hasNStep bool) { return p.gamma, p.nStep > 0 }

// Reseed gives a sample that has a seed the one for a place in a mix. The seeds of different places are unrelated.
func (p *Params) Reseed(place int) {
	if place > 0 {
		p.seed = random.New(^p.seed).Number(place)
	}
}
