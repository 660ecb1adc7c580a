package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// checkGrouping checks that an append names its rows' groups, or else fills whole new ones.
func (c *Call) checkGrouping() error {
	n, groups, hasVersion := c.batchShape[0], c.table.definition.Groups, c.Params.groupVersion >= 0
	switch {
	case hasVersion && groups == nil:
		return c.needGroups("version")
	case hasVersion && c.In.Has(column.Group):
		return fault.Invalid.Errorf(`version does nothing with "_group": a group gets its version when it is opened`)
	case groups == nil || c.In.Has(column.Group):
	case n > 0 && n%groups.Size != 0:
		return fault.Invalid.Errorf(`without "_group", an append fills whole groups of %d rows, and this one has %d; open a group, and name it`, groups.Size, n)
	}
	return nil
}

// appendToGroups is the rest of an append to a table with groups.
func (c *Call) appendToGroups(in Batch) error {
	if !in.Has(column.Group) {
		return c.appendWholeGroups(in)
	}
	picks, err := c.admitToGroups()
	if err != nil {
		return err
	}
	_, next := c.table.index.Bounds()
	if ids := result[rows.ID](c, column.ID); ids != nil {
		rows.Fill(ids, -1)
		for i, row := range picks {
			ids[row] = next + rows.ID(i)
		}
	}
	if len(picks) == c.batchShape[0] {
		return c.appendRows(in, len(picks))
	}
	c.tx.unrepeatable, c.tx.refused = true, c.tx.refused+c.batchShape[0]-len(picks)
	if in, err = c.markGaps(in, picks); err != nil || len(picks) == 0 {
		return err
	}
	if in, err = c.pick(in, picks); err != nil {
		return err
	}
	return c.appendRows(in, len(picks))
}

// appendWholeGroups opens a group for each size rows.
func (c *Call) appendWholeGroups(in Batch) error {
	t, n, size := c.table, c.batchShape[0], c.table.definition.Groups.Size
	if err := t.checkFits(in, n); err != nil { // first, since a table has slots for only so many groups
		return t.wrap(err)
	}
	live := n / size
	if len(t.holding) == 0 || t.definition.Groups.MaxOpen == nil { // each leaves the count as soon as it is full
		live = 1
	}
	if err := c.admitGroups(live); err != nil {
		return err
	}
	opened, err := c.openGroups(n / size)
	if err != nil {
		return err
	}
	in = slices.Clone(in)
	if in[column.Group], err = c.work.Array(nil, tensor.Int64, c.batchShape); err != nil {
		return err
	}
	for row, ids := 0, elem.View[int64](in[column.Group].Host); row < n; row++ {
		ids[row] = t.groups.ID(opened[row/size])
	}
	c.numberRows()
	return c.appendRows(in, n)
}

// admitToGroups returns the rows of an append whose groups are open and have room for them.
func (c *Call) admitToGroups() (picks []int32, err error) {
	slots, err := c.findGroups()
	if err != nil {
		return nil, err
	}
	t, taken := c.table, map[group.Slot]int{}
	picks = slots[:0] // which never passes the row that is being read
	for row, g := range slots {
		if g != rows.None && !t.groups.IsSealed(g) && t.groups.Len(g)+taken[g] < t.definition.Groups.Size {
			picks, taken[g] = append(picks, int32(row)), taken[g]+1
		}
	}
	return picks, nil
}

// markGaps puts a gap in a stream wherever a row is not picked, so that no window or return spans the place.
func (c *Call) markGaps(in Batch, picks []int32) (_ Batch, err error) {
	if !c.table.HasEpisodes() {
		return in, nil
	}
	given := in[column.Gap].Host
	in = slices.Clone(in)
	if in[column.Gap], err = c.work.Array(nil, tensor.Bool, c.batchShape); err != nil {
		return nil, err
	}
	gaps, lastPicked, cut := in[column.Gap].Host, map[int64]int{}, []int64{}
	clear(gaps[copy(gaps, given):])
	for row, stream := range elem.View[int64](in[column.Stream].Host) {
		if len(picks) > 0 && int(picks[0]) == row {
			lastPicked[stream], picks = row, picks[1:]
		} else if last, ok := lastPicked[stream]; ok {
			gaps[last] = 1
		} else {
			cut = append(cut, stream)
		}
	}
	c.tx.Cut(c.table, cut, false)
	return in, nil
}

// pick returns a batch of some of an append's rows.
func (c *Call) pick(in Batch, picks []int32) (picked Batch, err error) {
	columns := c.table.columns
	picked = slices.Clone(in)
	for i := 0; i < columns.Frames.Sent && err == nil; i++ {
		switch spec := &columns.All[i]; {
		case !in.Has(i):
		case spec.IsRagged():
			picked[i], err = c.pickSteps(in[i], spec, elem.View[int64](in[spec.Length].Host), picks)
		default:
			width, _ := spec.Size()
			picked[i].Shape = c.work.Shape([]int{len(picks)}, spec.Shape...)
			picked[i].Span, err = c.work.Pack(in[i].Span, width, picks)
		}
	}
	return picked, err
}

// pickSteps is pick for one ragged field.
func (c *Call) pickSteps(values device.Array, field *column.Column, lengths []int64, picks []int32) (device.Array, error) {
	runs, err := device.Scratch[device.Extent](c.work, len(picks))
	if err != nil {
		return values, err
	}
	row, start, steps := int32(0), int64(0), 0
	for i, pick := range picks {
		for ; row < pick; row++ {
			start += lengths[row]
		}
		runs[i], steps = device.Extent{Slot: int32(start), Count: int32(lengths[pick])}, steps+int(lengths[pick])
	}
	picked, err := c.work.Array(values.GPU, values.DType, c.work.Shape([]int{steps}, field.Shape...))
	if err != nil || steps == 0 {
		return picked, err
	}
	width, _ := field.Size()
	return picked, c.work.Gather([]device.Column{{Ring: values.Span, Stride: width, Width: width, Extents: runs, Batch: picked.Span}})
}
