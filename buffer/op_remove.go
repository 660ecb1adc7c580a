package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// remove takes out the rows with some ids, and says which of them the table held before the call.
var remove = &Op{
	Name: "remove", Access: Write, Right: access.Change,
	takes: takesIDs,
	check: checkIDs,
	gives: func(c *Call) { c.give(column.Found, c.batchShape) },
	run:   runRemove,
}

func runRemove(c *Call) error {
	t := c.table
	slots, err := c.lookUp()
	if err != nil {
		return err
	}
	// Each row must be dropped once, and the oldest first.
	ids, err := device.Scratch[rows.ID](c.work, len(slots))
	if err != nil {
		return err
	}
	ids = ids[:0]
	for i, id := range elem.View[rows.ID](c.In[column.ID].Host) {
		if slots[i] != rows.None {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	ids = slices.Compact(ids)
	if err := c.work.Charge(len(ids) * t.slots.UndoBytes()); err != nil {
		return err
	}
	t.index.Slots(ids, slots)
	if err := c.tx.followRemoval(t, ids, slots); err != nil {
		return err
	}
	t.drop(slots[:len(ids)], rows.Removed)
	return nil
}
