package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
)

// get gives the rows with some ids, and zeros for those that the table does not hold.
var get = &Op{
	Name: "get", Access: Read, Right: access.Read,
	takes: takesIDs,
	check: checkIDs,
	gives: func(c *Call) {
		c.give(column.Found, c.batchShape)
		c.giveFields()
		for i, part := range c.table.values {
			if _, settable := part.(rows.Settable); settable {
				c.give(i, c.batchShape[:1])
			}
		}
	},
	run: func(c *Call) error {
		_, _, err := c.readByID()
		return err
	},
}

// readByID fills in a call's results from the rows that its ids name. It returns their slots, and also those
// of the rows that parts are asked about, which for whole windows are the first of each.
func (c *Call) readByID() (slots, firsts []rows.Slot, err error) {
	if slots, err = c.lookUp(); err != nil {
		return nil, nil, err
	}
	if firsts = slots; len(c.batchShape) == 2 {
		if firsts, err = device.Scratch[rows.Slot](c.work, c.batchShape[0]); err != nil {
			return nil, nil, err
		}
		for i := range firsts {
			firsts[i] = slots[i*c.batchShape[1]]
		}
	}
	c.fillKept(firsts)
	return slots, firsts, c.gatherRows(slots)
}
