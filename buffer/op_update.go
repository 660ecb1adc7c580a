package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/access"
)

// update sets some values of the rows with some ids, and gives the old ones. It skips ids that the table does not hold.
var update = &Op{
	Name: "update", Access: Write, Right: access.Change,
	takes: takesIDs | takesFields | takesSettable,
	check: checkIDs,
	gives: func(c *Call) {
		c.give(column.Found, c.batchShape)
		for i := column.ID + 1; i < len(c.In); i++ {
			if c.In.Has(i) && i < column.FirstField {
				c.give(i, c.batchShape[:1])
			} else if c.In.Has(i) && c.table.columns.IsField(i) {
				c.giveField(i, c.batchShape)
			}
		}
	},
	run: runUpdate,
}

func runUpdate(c *Call) error {
	slots, firsts, err := c.findByID()
	if err != nil {
		return err
	}
	if err := c.gatherRows(slots); err != nil {
		return err
	}
	return c.write(slots, firsts)
}

// write stores the inputs in the rows that findByID has found, and skips None.
func (c *Call) write(slots, firsts []rows.Slot) error {
	t := c.table
	if err := c.checkLengthsKept(slots); err != nil || !slices.ContainsFunc(slots, func(slot rows.Slot) bool { return slot != rows.None }) {
		return err
	}
	for i, part := range t.values {
		if c.In.Has(i) && part != nil {
			part.(rows.Settable).Put(firsts, c.In[i].Host)
		}
	}
	if t.readiness != nil {
		t.readiness.updated(c.In, slots)
	}
	if !c.In[column.FirstField:].Any() {
		return nil
	}
	// One launch must not write a slot twice, so keep only the last value of each.
	seen, err := rows.NewSeen(c.work, len(slots))
	if err != nil {
		return err
	}
	for i, slot := range slices.Backward(slots) {
		if slot != rows.None && !seen.Add(slot) {
			slots[i] = rows.None
		}
	}
	if err := t.state.BeforeWrite(&c.tx.Tx, state.AnySlots, t.definition.Capacity); err != nil {
		return err
	}
	return t.storage.Write(&c.tx.Tx, c.In, slots)
}
