package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// This file has the steps of a Conversion for ragged fields. On an axis that both tables have, rows take only their
// lengths along. Their steps are copied as the Copier names them, so that its pace holds for those too.

// axisPair is an axis of the new table, and the one of the original from which rows take their lengths, or nil.
type axisPair struct{ from, to *storage.Axis }

// changedSteps are runs of slots, on an axis of the original, that have new values.
type changedSteps struct {
	axisPair
	runs    []device.Extent
	sources []storage.StepSource
}

// pairAxes returns a pair for each axis of the new table.
func (c *Conversion) pairAxes() (pairs []axisPair) {
	for _, axis := range c.to.storage.Axes {
		pair := axisPair{to: axis}
		_, hadField := c.from.definition.Fields[axis.Name]
		isNewString := c.to.definition.Fields[axis.Name].IsString && !hadField
		if length, hadAxis := c.from.columns.ByName[c.to.columns.All[axis.Length].Name]; hadAxis && !isNewString {
			pair.from = c.from.storage.Axis(length)
		}
		pairs = append(pairs, pair)
	}
	return pairs
}

// goesBySteps reports whether a field of the new table lies on an axis that both tables have.
func (c *Conversion) goesBySteps(field int) bool {
	return slices.ContainsFunc(c.axes, func(pair axisPair) bool { return pair.from != nil && pair.to == c.to.storage.Axis(field) })
}

// noteSteps is Note for what a write has of one axis.
func (c *Conversion) noteSteps(pair axisPair, write effect.Write) {
	if pair.from == nil {
		return
	}
	sources, width := c.stepSources(pair, write.Columns)
	if len(sources) == 0 {
		return
	}
	for slots := range slices.Chunk(write.Slots, max(1, stepBytes/width)) {
		changed := changedSteps{axisPair: pair, sources: sources}
		for first, count := range effect.Runs(slots) {
			changed.runs = append(changed.runs, device.Extent{Slot: first, Count: int32(count)})
		}
		c.changedSteps = append(c.changedSteps, changed)
	}
}

// stepSources returns the fields on an axis that must follow some written columns, and their bytes in a step.
// A new field gets its default wherever the original's first field that is not late was written, since each append writes that.
func (c *Conversion) stepSources(pair axisPair, written []effect.Column) (sources []storage.StepSource, width int) {
	old := c.from.columns
	onAxis := old.All[pair.from.Length].Of
	appended := onAxis[slices.IndexFunc(onAxis, func(field int) bool { return !old.All[field].Late })]
	for _, i := range c.to.columns.All[pair.to.Length].Of {
		field, source := &c.to.columns.All[i], storage.StepSource{Field: i}
		var exists bool
		if source.From, exists = old.ByName[field.Name]; !exists {
			source.From, source.Default = appended, field.Default
		}
		isWritten := slices.ContainsFunc(written, func(values effect.Column) bool { return values.Name == old.All[source.From].Name })
		if size, _ := field.Size(); isWritten && (exists || !field.Late) {
			sources, width = append(sources, source), width+size
		}
	}
	return sources, width
}

// fitAxes returns the lowest id from which the original's rows fit the new axes.
func (c *Conversion) fitAxes() (floor rows.ID, err error) {
	index := c.from.index
	floor, _ = index.Bounds()
	for _, pair := range c.axes {
		if pair.from == nil || index.Len() == 0 {
			continue
		}
		if first := pair.to.FirstFitting(pair.from); first > floor {
			floor = first
			// A newest row that fits nowhere must not quietly empty the table.
			if err := pair.to.CheckLength(pair.from, c.from.ring.Slot(index.At(index.Len()-1))); err != nil {
				return 0, err
			}
		}
	}
	return floor, nil
}

// placeOnAxes gives the rows in some slots of the original their steps in the new table, where they are about to lie in placed.
func (c *Conversion) placeOnAxes(slots, placed []rows.Slot) (err error) {
	for _, pair := range c.axes {
		if pair.from != nil {
			err = pair.to.CopyExtents(pair.from, slots, placed)
		} else {
			err = pair.to.AddExtents(placed, int64(c.defaultLength(pair.to.Length)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// defaultLength returns the length that rows get on the new axis of a column: that of its string's default, or else 0.
func (c *Conversion) defaultLength(i int) int {
	if text, found := c.to.columns.ByName[c.to.columns.All[i].Axis]; found && c.to.columns.All[text].IsString {
		return len(c.to.columns.All[text].Default)
	}
	return 0
}
