package state

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Tx is what a transaction's changes to all of its sets have in common.
type Tx struct {
	Work      *device.Work
	Journaled bool // whether changes are logged

	reads      []device.Column // of the next Gather
	afterReads []transposition
	lent       map[uint64]bool // the start of each span that Lend has given
}

// Read adds a copy to the next Gather.
func (tx *Tx) Read(column device.Column) { tx.reads = append(tx.reads, column) }

// TransposeAfterGather makes the next Gather end with a transposition of what it has read. See [device.Work.Transpose].
func (tx *Tx) TransposeAfterGather(out device.Span, in device.Array) {
	tx.afterReads = append(tx.afterReads, transposition{out, in})
}

type transposition struct {
	out device.Span
	in  device.Array
}

// Gather makes all the copies that Read has added, in one launch. They see the transaction's own writes to s.
func (tx *Tx) Gather(s *Set) error {
	reads := tx.reads
	if tx.reads = tx.reads[:0]; len(reads) == 0 {
		return nil
	}
	if err := s.writes.flush(tx.Work); err != nil {
		return err
	}
	err := tx.Work.Gather(reads)
	for i := 0; i < len(tx.afterReads) && err == nil; i++ {
		err = tx.Work.Transpose(tx.afterReads[i].out, tx.afterReads[i].in)
	}
	tx.afterReads = nil
	return err
}

// Draw is Gather for a draw that the GPU of s makes. A copy with nil slots takes the rows that are drawn.
func (tx *Tx) Draw(s *Set, draw device.Draw) error {
	draw.Columns, tx.reads = tx.reads, tx.reads[:0]
	if err := s.writes.flush(tx.Work); err != nil {
		return err
	}
	return tx.Work.Draw(s.device, draw)
}

// Lend returns a column's own memory, which a commit may change. Call Detach on whatever must outlive that.
func (tx *Tx) Lend(c *Column) device.Span {
	if tx.lent == nil {
		tx.lent = map[uint64]bool{}
	}
	tx.lent[c.Span().Start()] = true
	return c.Span()
}

// Detach returns span, or a copy of it if it came from Lend.
// Ops never return sub-slices, so the start address identifies lent memory.
func (tx *Tx) Detach(span device.Span) (device.Span, error) {
	if span.Size > 0 && tx.lent[span.Start()] {
		return tx.Work.Clone(span)
	}
	return span, nil
}

// Reset readies tx for another transaction, and drops its references to memory.
func (tx *Tx) Reset() {
	clear(tx.lent)
	clear(tx.reads[:cap(tx.reads)])
	tx.reads, tx.afterReads = tx.reads[:0], nil
}

// Column has a value of a fixed width for each slot of a domain, on the set's device. It is stored.
type Column struct {
	set    *Set
	name   string
	bools  bool
	memory device.Column // with no slots and no batch
}

// Place says where in a slot a column lies.
type Place struct {
	Name          string
	Offset, Width int
	// Bools says that the values are bools. Unless it is logged, a batch of them on a GPU may have any byte but 0 for true.
	Bools bool
}

// NewColumns declares columns of zeros that lie side by side, with stride bytes for each slot.
func NewColumns(d *Domain, stride int, places ...Place) []*Column {
	var columns []*Column
	for _, p := range places {
		c := &Column{set: d.set, name: p.Name, bools: p.Bools, memory: device.Column{Stride: stride, Width: p.Width}}
		columns, d.stored = append(columns, c), append(d.stored, storedColumn{name: p.Name, width: p.Width, read: c.read, replay: c.replay})
	}
	d.set.memory.want(d.set.device, d.slots, stride, func(span device.Span) {
		for i, c := range columns {
			c.memory.Ring = span.Slice(places[i].Offset, span.Size)
		}
	})
	return columns
}

// NewColumn declares a column that lies alone.
func NewColumn(d *Domain, name string, width int) *Column {
	return NewColumns(d, width, Place{Name: name, Width: width})[0]
}

// NewView declares another column, whose slots lie end to end in the memory of a column that lies alone, from an offset on.
func NewView(d *Domain, name string, of *Column, offset, width int) *Column {
	c := &Column{set: d.set, name: name, memory: device.Column{Stride: width, Width: width}}
	d.stored = append(d.stored, storedColumn{name: name, width: width, read: c.read, replay: c.replay})
	d.set.memory.want(d.set.device, 0, width, func(device.Span) { c.memory.Ring = of.Span().Slice(offset, offset+d.slots*width) })
	return c
}

// Span returns the column's memory from its place in slot 0 on, for reading.
func (c *Column) Span() device.Span { return c.memory.Ring }

// With pairs some of the column's slots with a dense batch.
func (c *Column) With(slots []int32, batch device.Span) device.Column {
	column := c.memory
	column.Slots, column.Batch = slots, batch
	return column
}

// Write queues a batch for some slots, which must be distinct, and logs it. A slot of -1 is skipped.
// Neither may change until the transaction ends. See [Set.BeforeWrite].
func (c *Column) Write(tx *Tx, slots []int32, batch device.Span) error {
	return c.write(tx, slots, c.With(slots, batch))
}

// WritePicked is Write for some of a batch's rows: slots[i] takes row picks[i].
//
// It first packs those rows, on the batch's device, if the others would be logged, sent to another device,
// or kept from a loop's next iteration.
func (c *Column) WritePicked(tx *Tx, slots, picks []int32, batch device.Span) error {
	if !tx.Journaled && batch.GPU == c.Span().GPU && !tx.Work.InLoop() {
		column := c.With(slots, batch)
		column.Picks = picks
		return c.write(tx, slots, column)
	}
	packed, err := tx.Work.Pack(batch, c.memory.Width, picks)
	if err != nil {
		return err
	}
	return c.Write(tx, slots, packed)
}

// write queues a scatter. It needs its slots as a list only for the log and the backlogs.
func (c *Column) write(tx *Tx, slots []int32, column device.Column) error {
	batch, err := tx.Detach(column.Batch)
	if err != nil {
		return err
	}
	c.set.changed = true
	c.set.touch(c.name, slots)
	tx.Work.Keep(device.HostSpan(elem.Bytes(slots)))
	if tx.Journaled {
		data, err := tx.Work.Download(batch)
		if err != nil {
			return err
		}
		tx.Work.Keep(batch)
		c.set.writes.log(slots, c.name, data)
	}
	column.Batch, column.Bools = batch, c.bools && batch.GPU != nil
	return c.set.writes.queue(tx.Work, column)
}

func (c *Column) read(work *device.Work, slots []int32) ([]byte, error) {
	batch, err := work.Alloc(c.Span().GPU, len(slots)*c.memory.Width)
	if err != nil {
		return nil, err
	}
	column, err := c.withRuns(work, slots, batch)
	if err != nil {
		return nil, err
	}
	if err := work.Gather([]device.Column{column}); err != nil {
		return nil, err
	}
	return work.Download(batch)
}

func (c *Column) replay(work *device.Work, slots []int32, data []byte) error {
	column, err := c.withRuns(work, slots, device.HostSpan(data))
	if err != nil {
		return err
	}
	return work.Scatter([]device.Column{column})
}
