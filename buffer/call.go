package buffer

import (
	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
)

// Call is one operation with its arguments. Its methods here and in results.go are the steps that ops share.
type Call struct {
	Op     *Op
	Params *Params
	In     Batch
	// Skip marks the columns that the caller will not use, which are then left out. It may be nil.
	Skip []bool
	// Discard leaves out all the results.
	Discard bool
	// Mixed says that some of an update's rows are other tables', so their lengths may pass this one's max.
	Mixed bool
	// Lost, unless nil, picks the ids that a rewind has given to other rows. They are not found.
	Lost func(id int64) bool
	// Timeline, unless nil, is where the inputs' _group came from. A group that was opened on a later one is another, and is not found.
	Timeline *Timeline
	// Out is absent on entry, and gets the results.
	Out Batch
	// Into, if it is on the table's device and has room for all of a sample's results, each at its
	// NextOffset, is where the fields are gathered. It is never read.
	Into device.Span
	// Targets, unless nil, has memory for some results, by column. A result that is made on that device goes there.
	Targets Batch
	// Placed is set if Into is on a GPU and gets the other results too, by the launch that gathers the fields.
	// Out has those in host memory as well, unless the GPU has made them.
	Placed bool
	// IDsOnHost asks for _id in host memory even then.
	IDsOnHost bool
	// ReplyBytes, unless 0, bounds the results together. It is checked before they get their memory.
	ReplyBytes int

	tx            *Tx // nil while a graph is compiled
	work          *device.Work
	table         *Table
	batchShape    []int // the leading lengths of the call's rows: [n], or [n, L] for windows
	steps         []int // of its ragged results, by axis; see measure
	consumer      *consumer.Consumer
	random        random.Key
	drawsOnGPU    bool
	followsChange bool // whether its transaction had changed the table before it
}

// perform runs the call or, with no transaction, declares its results.
func (c *Call) perform() (err error) {
	op := c.Op
	if op.carries != nil && c.In.Any() {
		c.Op, c.Discard = op.carries, true
		err = c.perform()
		c.Op, c.Discard, c.steps = op, false, nil
	}
	if err == nil && op.check != nil {
		err = c.table.wrap(op.check(c))
	}
	switch {
	case err != nil:
	case c.tx == nil:
		op.gives(c)
	default:
		c.followsChange = c.table.state.Changed()
		if err = op.run(c); err == nil {
			err = c.tx.endChange(c.table)
		}
	}
	return err
}

// checkIDs is the check of an op that takes _id, and other tensors with a value for each id.
// On a sequence table the ids may be whole windows.
func checkIDs(c *Call) error {
	switch ids := c.In[column.ID].Shape; {
	case !c.In.Has(column.ID) && c.In.Any():
		return fault.Invalid.Errorf(`"_id" is missing`)
	case len(ids) == 2 && c.table.definition.Sequence != nil:
		c.batchShape = ids
		return c.table.columns.CheckWindows(c.In)
	}
	return c.checkRows()
}

// checkRows checks that all inputs have the same number of rows. No inputs are no rows.
func (c *Call) checkRows() (err error) {
	n := 0
	if c.In.Any() {
		n, err = c.table.columns.CommonRows(c.In)
	}
	c.batchShape = c.work.Shape(nil, n)
	return err
}

// readInputs moves the inputs that are not fields to the host, and checks their values.
func (c *Call) readInputs() (err error) {
	for i := range column.FirstField {
		if !c.In.Has(i) {
			continue
		}
		if c.In[i].Span, err = c.work.Move(c.In[i].Span, nil); err != nil {
			return err
		}
		if part, ok := c.table.values[i].(rows.Settable); ok {
			if err := part.Validate(c.In[i].Host); err != nil {
				return c.table.wrap(err)
			}
		}
	}
	return c.readLengths()
}

// lookUp reads the inputs, allocates the results, and fills in _found.
// It returns the slot of each _id, or None where the table does not hold it.
func (c *Call) lookUp() ([]rows.Slot, error) {
	if err := c.readInputs(); err != nil {
		return nil, err
	}
	ids := elem.View[rows.ID](c.In[column.ID].Host)
	slots, err := device.Scratch[rows.Slot](c.work, len(ids))
	if err != nil {
		return nil, err
	}
	c.table.index.Slots(ids, slots)
	if c.Lost != nil {
		for i, id := range ids {
			if c.Lost(int64(id)) {
				slots[i] = rows.None
			}
		}
	}
	if err := c.measure(slots); err != nil {
		return nil, err
	}
	if err := c.allocate(device.Span{}); err != nil {
		return nil, err
	}
	c.fillHeld(column.Found, slots)
	return slots, nil
}
