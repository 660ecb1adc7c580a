package buffer

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
)

// This file refuses a Conversion that would lose work, or make up values. It judges the original as it is when frozen,
// so rows that were finished or given their late fields during the copy are no obstacle.

// checkLosses follows the last row.
func (c *Conversion) checkLosses() error { return cmp.Or(c.checkNoneLacking(), c.checkNoneHeld()) }

// checkNoneLacking refuses to make a field required, or to give it a default, while a row that is kept lacks it.
func (c *Conversion) checkNoneLacking() error {
	from := c.from
	required := from.lateSet(slices.DeleteFunc(from.definition.LateNames(), func(name string) bool {
		field, kept := c.to.definition.Fields[name]
		return !kept || field.Late
	}))
	if required == 0 || required&from.late.Lacking() == 0 {
		return nil
	}
	for row := range c.rowsBelow(c.next) {
		if lacked := from.lacks(row, required); lacked != 0 && c.keeps(row) {
			return fault.Conflict.Errorf("row %d lacks %s, which would no longer be late; set or remove such rows first",
				from.index.ID(row), fault.List(from.late.Names(lacked), "and"))
		}
	}
	return nil
}

// checkNoneHeld refuses to leave out a row that a consumer holds, or whose group is live.
// A copy under another name may leave out what its capacity has no room for, since the original keeps that.
func (c *Conversion) checkNoneHeld() error {
	keepsGroups := c.from.groups != nil && c.to.definition.Groups != nil
	if c.to.index.Len() == c.from.index.Len() || len(c.holders) == 0 && !keepsGroups || !c.inPlace && c.floor <= c.capacityFloor {
		return nil
	}
	for row := range c.rowsBelow(c.floor) { // a pool, which loses other rows, has no groups and no consumer that holds
		if !c.inPlace && c.from.index.ID(row) < c.capacityFloor {
			continue
		}
		if holder := c.holderOf(row); holder != nil {
			return c.refuseLoss(row, fmt.Sprintf("which consumer %q has not finished", holder.Name))
		}
		if keepsGroups && c.isLive(c.from.groups.Of(row)) {
			return c.refuseLoss(row, fmt.Sprintf("whose group, %d, is live", c.from.groups.ID(c.from.groups.Of(row))))
		}
	}
	return nil
}

// rowsBelow yields the slots of the original's rows below an id, oldest first.
func (c *Conversion) rowsBelow(end rows.ID) iter.Seq[rows.Slot] {
	return func(yield func(rows.Slot) bool) {
		for slots := range rows.Chunks(c.from.index) {
			for _, row := range slots {
				if c.from.index.ID(row) >= end || !yield(row) {
					return
				}
			}
		}
	}
}

// keeps reports whether the new table has a row of the original.
func (c *Conversion) keeps(row rows.Slot) bool {
	var placed [1]rows.Slot
	c.to.index.Slots([]rows.ID{c.from.index.ID(row)}, placed[:])
	return placed[0] != rows.None
}

// refuseLoss names the oldest row that must not be lost, and the room that would keep it.
func (c *Conversion) refuseLoss(row rows.Slot, why string) error {
	id := c.from.index.ID(row)
	var needs []string
	if _, next := c.from.index.Bounds(); id < c.capacityFloor {
		needs = append(needs, fmt.Sprintf("a capacity of %d", next-id))
	}
	for _, pair := range c.axes {
		if pair.from != nil && pair.from.UsedFrom(row) > pair.to.Capacity {
			needs = append(needs, fmt.Sprintf("a capacity of %d on the axis %q", pair.from.UsedFrom(row), pair.to.Name))
		}
	}
	return fault.Conflict.Errorf("there would be no room for row %d, %s; keeping it takes %s", id, why, fault.List(needs, "and"))
}

// findHolders returns the original's consumers that hold, and will go on doing so.
func (c *Conversion) findHolders() (holders []*consumer.Consumer) {
	for _, pair := range c.consumers {
		if *pair.from.Definition.Hold && *pair.to.Definition.Hold {
			holders = append(holders, pair.from)
		}
	}
	return holders
}

// holderOf returns one of those that has yet to finish a row of the original, or nil.
func (c *Conversion) holderOf(row rows.Slot) *consumer.Consumer {
	for _, holder := range c.holders {
		if c.from.isUnfinished(holder, row) {
			return holder
		}
	}
	return nil
}

// isLive reports whether a group of the original is open, or has a row with a holder.
func (c *Conversion) isLive(g group.Slot) bool {
	groups := c.from.groups
	if !groups.IsSealed(g) || !groups.IsLive(g) {
		return groups.IsLive(g)
	}
	return slices.ContainsFunc(slices.Collect(groups.Rows(g)), func(row rows.Slot) bool { return c.holderOf(row) != nil })
}
