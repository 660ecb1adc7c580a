package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// This file has the three ops that take leases. Each says which of its leases were still held, and does nothing with the others.

// ack finishes a pass of leased units, and writes any values to their rows in the same step.
var ack = leaseOp("ack", takesFields|takesSettable, nil, func(c *Call, held heldLeases) error {
	c.tx.unrepeatable = true
	if err := c.checkWindows(held); err != nil {
		return err
	}
	if err := c.write(held.slots, held.firsts); err != nil {
		return err
	}
	for _, unit := range held.units {
		c.consumer.Finish(unit)
	}
	c.table.progressed(c.consumer, held.units)
	return nil
})

// renew starts the time of leases again.
var renew = leaseOp("renew", 0, nil, func(c *Call, held heldLeases) error {
	c.consumer.Renew(held.units)
	return nil
})

// release gives leased units back at once.
var release = leaseOp("release", 0, &Param{Parse: func(p *Params, text string) error { return parseBool(&p.failed, text) }},
	func(c *Call, held heldLeases) error {
		for _, unit := range held.units {
			// A window may have lost a row to the one before it.
			if c.consumer.Status(unit) != consumer.Absent && c.consumer.Release(unit, c.Params.failed) {
				if err := c.tx.dropExhausted(c.table, c.consumer, unit); err != nil {
					return err
				}
			}
		}
		return nil
	})

// heldLeases are the leases of a call that are still held.
type heldLeases struct {
	units         []rows.Slot // each once
	slots, firsts []rows.Slot // as from findByID, with None for the others
}

func leaseOp(name string, takes inputs, failed *Param, do func(*Call, heldLeases) error) *Op {
	params := ParamSet{Required: "consumer", ByName: map[string]Param{"consumer": consumerParam}}
	if failed != nil {
		params.ByName["failed"] = *failed
	}
	return &Op{
		Name: name, Access: Write, Right: access.Change, Params: params,
		takes: takesIDs | takesLeases | takes,
		check: checkLeases,
		gives: func(c *Call) { c.give(column.Found, c.batchShape[:1]) },
		run: func(c *Call) error {
			held, err := c.findLeases()
			if err != nil {
				return err
			}
			return do(c, held)
		},
	}
}

func checkLeases(c *Call) error {
	if err := c.findConsumer(); err != nil {
		return err
	}
	switch {
	case !c.consumer.Leases():
		return fault.Invalid.Errorf(`consumer %q has no "lease", so its rows are finished when they are given out; use update to write to them`, c.consumer.Name)
	case c.In.Any() && !c.In.Has(column.Lease):
		return fault.Invalid.Errorf(`"_lease" is missing; consume gave one with each "_id"`)
	}
	return checkIDs(c)
}

// findLeases fills in _found.
func (c *Call) findLeases() (held heldLeases, err error) {
	t := c.table
	if held.slots, held.firsts, err = c.findByID(); err != nil {
		return held, err
	}
	if err := c.work.Charge(len(held.slots) * t.slots.UndoBytes()); err != nil {
		return held, err
	}
	seen, err := rows.NewSeen(c.work, len(held.firsts))
	if err != nil {
		return held, err
	}
	held.units = make([]rows.Slot, 0, len(held.firsts))
	for i, lease := range elem.View[int64](c.In[column.Lease].Host) {
		if row := held.firsts[i]; row != rows.None && c.consumer.IsHeldBy(t.unitOf(c.consumer, row), lease) && seen.Add(row) {
			held.units = append(held.units, t.unitOf(c.consumer, row))
			continue
		}
		length := len(held.slots) / len(held.firsts)
		rows.Fill(held.slots[i*length:][:length], rows.None)
		held.firsts[i] = rows.None
	}
	if c.fillHeld(column.Found, held.firsts); isByGroup(c.consumer) {
		held.units, err = c.wholeGroups(held.units)
	}
	return held, err
}

// checkWindows refuses ids that are not the rows of their leased windows, so that no other row is written.
func (c *Call) checkWindows(held heldLeases) error {
	for i, first := range held.firsts {
		if len(c.batchShape) < 2 || first == rows.None {
			continue
		}
		t, window := c.table, slices.Collect(c.table.links.Window(first))
		for at, row := range held.slots[i*c.batchShape[1]:][:c.batchShape[1]] {
			if row != rows.None && (at >= len(window) || row != window[at]) {
				return t.wrap(fault.Invalid.Errorf(`"_id" has row %d at step %d of the window from row %d, and it is not there`, t.index.ID(row), at, t.index.ID(first)))
			}
		}
	}
	return nil
}

// wholeGroups is given the group of each of some different rows, and returns each group once. They must be all its rows.
func (c *Call) wholeGroups(ofRows []group.Slot) ([]group.Slot, error) {
	groups := c.table.groups
	slices.Sort(ofRows)
	for rest := ofRows; len(rest) > 0; {
		g := rest[0]
		named, _ := slices.BinarySearch(rest, g+1)
		if named < groups.Len(g) {
			return nil, c.table.wrap(fault.Invalid.Errorf("consumer %q takes whole groups, and this %s names %d of the %d rows of group %d",
				c.consumer.Name, c.Op.Name, named, groups.Len(g), groups.ID(g)))
		}
		rest = rest[named:]
	}
	return slices.Compact(ofRows), nil
}
