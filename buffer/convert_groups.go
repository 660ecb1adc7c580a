package buffer

import (
	"math"
	"slices"

	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
)

// This file has the steps of a Conversion for groups. While rows are being copied, a group has only some of them, and would
// be sealed or dropped by the wrong count. So the new table has no groups until the original is frozen, and then gets each whole.

// detachGroups makes a table with no rows act as one without groups, until attach is called.
func (t *Table) detachGroups() (attach func()) {
	groups, parts := t.groups, t.parts
	if groups != nil {
		t.groups, t.parts = nil, slices.DeleteFunc(slices.Clone(parts), func(part rows.Part) bool { return part == groups })
	}
	return func() { t.groups, t.parts = groups, parts }
}

// checkGrouped refuses to give groups to rows that are in none.
func (c *Conversion) checkGrouped() error {
	if c.to.definition.Groups != nil && c.from.groups == nil && c.from.index.Len() > 0 {
		return fault.Conflict.Errorf(`%s would be in no group, so it cannot get "groups"; clear it first, or export the rows and append them to a new table`,
			counted(c.from.index.Len(), "row"))
	}
	return nil
}

// beginGroups follows the last row, and leaves the original's groups for adoptGroups.
func (c *Conversion) beginGroups() {
	if c.attachGroups(); c.to.groups != nil && c.from.groups != nil {
		c.groupsLeft = c.to.groups.TakeOver(c.from.groups)
	}
}

// adoptGroups gives the new table the next few groups. It drops those that are then short, as any change of a table does.
func (c *Conversion) adoptGroups(tx *Tx) error {
	var members []rows.Slot
	for _, g := range take(&c.groupsLeft, max(1, mostStepRows/c.from.definition.Groups.Size)) {
		members = members[:0]
		for row := range c.from.groups.Rows(g) {
			if id := c.from.index.ID(row); id >= c.floor {
				members = append(members, c.to.ring.Slot(id))
			}
		}
		if len(members) == 0 && c.from.groups.IsSealed(g) {
			continue
		}
		if err := c.checkGroupFits(g, len(members)); err != nil {
			return err
		}
		c.adopt(g, members)
		if err := tx.settleGroups(c.to); err != nil {
			return err
		}
	}
	return nil
}

// checkGroupFits refuses a definition that has no place for a group of the original, which keeps some rows.
func (c *Conversion) checkGroupFits(g group.Slot, kept int) error {
	groups, definition := c.from.groups, c.to.definition.Groups
	switch id := groups.ID(g); {
	case kept > definition.Size:
		return fault.Conflict.Errorf("group %d has %d rows, and groups.size would be %d; remove such groups first", id, kept, definition.Size)
	case kept < *definition.Min && groups.IsSealed(g) && c.inPlace && c.isLive(g):
		return fault.Conflict.Errorf("group %d is live and sealed with %s, so a groups.min of %d would drop it; let its consumers finish it first",
			id, counted(kept, "row"), *definition.Min)
	case c.to.groups.IsFull():
		return fault.Conflict.Errorf("%d groups are open, and there would be no room for them all; give groups.max_open that many, or seal them first", groups.Counts().Open)
	}
	return nil
}

func (c *Conversion) adopt(g group.Slot, members []rows.Slot) {
	t, latest := c.to, uint64(math.MaxUint64)
	if !c.inPlace { // a copy's timelines are its own
		latest = t.timelines.number()
	}
	slot := t.groups.Adopt(c.from.groups, g, members, latest)
	for _, consumer := range t.readiness.byGroup {
		consumer.Added([]rows.Slot{slot})
	}
	for _, pair := range c.consumers {
		if isByGroup(pair.to) {
			pair.to.CopyProgress(pair.from, g, slot, c.inPlace)
		}
	}
	if t.groups.IsSealed(slot) { // now, since whether a short group counts as dropped depends on whether it is live
		t.readiness.reviewGroup(slot)
	}
}
