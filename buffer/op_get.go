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
	Params: withReadParams(ParamSet{}),
	takes:  takesIDs,
	check: func(c *Call) error {
		if err := checkIDs(c); err != nil {
			return err
		}
		return c.checkRead()
	},
	gives: func(c *Call) {
		c.give(column.Found, c.batchShape)
		c.giveRead()
		for i, part := range c.table.values {
			if _, settable := part.(rows.Settable); settable {
				c.give(i, c.batchShape[:1])
			}
		}
	},
	run: func(c *Call) error {
		slots, firsts, err := c.findByID()
		if err != nil {
			return err
		}
		return c.read(slots, firsts)
	},
}

// findByID fills in _found and the results that parts keep. It returns the slots of the rows that the call's ids name,
// and also those of the rows that parts are asked about, which for whole windows are the first of each.
func (c *Call) findByID() (slots, firsts []rows.Slot, err error) {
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
	return slots, firsts, nil
}
