package buffer

import (
	"math/rand/v2"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/sampler"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/schema"
)

// A GPU makes a sample's draws itself if each row follows from a random number by arithmetic alone. It gives the rows
// that the uniform sampler would, and the host's work is then the same for any number of them.

// mayDrawOnGPU reports whether a table's definition allows that. Windows, frames, pools and the parts of rollouts need
// lists that only the host has.
func mayDrawOnGPU(definition *schema.Table) bool {
	return definition.Sampler.Kind == schema.Uniform && definition.Sequence == nil && definition.Frames == nil && !definition.IsPool() &&
		definition.Ragged == nil && definition.Groups == nil && len(definition.LateNames()) == 0
}

// mirrorLinks gives the table's GPU, if it has one, the links that its n-step draws will follow.
func (t *Table) mirrorLinks() {
	if t.drawsOnGPU && checkLookAhead(t.definition, &Params{nStep: 1}) == nil {
		t.gpuLinks = t.links.Mirror()
	}
}

// canDrawOnGPU reports whether the table's state and the call's parameters allow it too.
func (c *Call) canDrawOnGPU() bool {
	t, p := c.table, c.Params
	if t.storage.GPU() == nil || !t.drawsOnGPU || t.index.Holes() > 0 || p.n == 0 || p.sampler.Distinct || len(p.future)+len(p.steps) > 0 {
		return false
	}
	_, hasLinks := t.gpuLinks.Span()
	return p.nStep == 0 || hasLinks && p.nStep <= device.MaxSteps
}

// isMadeOnGPU reports whether a result that is no field comes from the GPU's draw. One that is wanted in host memory
// is cheaper to work out there than to download, unless it takes a walk.
func (c *Call) isMadeOnGPU(i int) bool {
	switch i {
	case column.ID:
		return c.drawsOnGPU && c.Placed && !c.IDsOnHost
	case column.Probability, column.Weight:
		return c.drawsOnGPU && c.Placed
	}
	return c.drawsOnGPU && i == column.Discount
}

// drawOnGPU fills in all the results of the draws.
func (c *Call) drawOnGPU(among sampler.Among) error {
	t, p := c.table, c.Params
	first, slot := [1]rows.ID{t.index.At(among.First)}, [1]rows.Slot{}
	t.index.Slots(first[:], slot[:])
	draw := device.Draw{Rows: p.n, Key: c.random, Count: among.Count, First: int(slot[0]), Capacity: t.definition.Capacity, FirstID: int64(first[0])}
	if c.isMadeOnGPU(column.ID) {
		draw.IDs = c.Out[column.ID].Span
	}
	ids := result[int64](c, column.ID)
	for i := range ids {
		ids[i] = draw.FirstID + int64(draw.Rank(i))
	}
	weighed, err := device.Scratch[float32](c.work, 2)
	if err != nil {
		return err
	}
	// All draws weigh the same as the first.
	if err := t.sampler.Draw(c.work, &p.sampler, among, c.random, sampler.Drawn{Slots: slot[:], Probabilities: weighed[:1], Weights: weighed[1:]}); err != nil {
		return err
	}
	c.repeat(column.Probability, weighed[:1])
	c.repeat(column.Weight, weighed[1:])
	if p.nStep > 0 {
		links, _ := t.gpuLinks.Span()
		draw.Transitions = device.Transitions{Steps: p.nStep, Gamma: p.gamma, Links: links, Discounts: c.Out[column.Discount].Span}
	}
	c.addFields(&draw)
	if err := c.tx.Draw(t.state, draw); err != nil {
		return err
	}
	c.countDraws(first[0] + rows.ID(draw.Rank(rand.IntN(p.n))))
	return nil
}

// repeat gives every draw the same value of a result. With a stride of 0, every slot holds that value.
func (c *Call) repeat(i int, value []float32) {
	if c.Out.Has(i) && c.isMadeOnGPU(i) {
		c.tx.Read(device.Column{Ring: device.HostSpan(elem.Bytes(value)), Width: 4, Batch: c.Out[i].Span})
	}
	rows.Fill(result[float32](c, i), value[0])
}

// addFields adds each field that is given to the part of the draw that it comes from.
func (c *Call) addFields(draw *device.Draw) {
	for i := column.FirstField; c.table.columns.IsField(i); i++ {
		if !c.Out.Has(i) {
			continue
		}
		switch read := c.table.storage.Packed(i).With(nil, c.Out[i].Span); c.sourceOf(i) {
		case lastStep:
			draw.Lasts = append(draw.Lasts, read)
		case everyStep:
			draw.Rewards, draw.RewardDType = read, c.Out[i].DType
		default:
			c.tx.Read(read)
		}
	}
}
