package host

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
)

// Draw is what a GPU's draw is checked against. A table in host memory uses its sampler instead.
func (s *stream) Draw(d device.Draw) error {
	firsts, ids := make([]int32, d.Rows), elem.View[int64](d.IDs.Host)
	for i := range firsts {
		firsts[i] = int32((d.First + d.Rank(i)) % d.Capacity)
	}
	for i := range ids {
		ids[i] = d.FirstID + int64(d.Rank(i))
	}
	if err := s.gatherAt(firsts, d.Columns...); err != nil || d.Steps == 0 {
		return err
	}
	return s.gatherTransitions(&d.Transitions, firsts)
}

func (s *stream) gatherTransitions(t *device.Transitions, firsts []int32) error {
	links, discounts := elem.View[int32](t.Links.Host), elem.View[float32](t.Discounts.Host)
	lasts, ends := make([]int32, len(firsts)), make([]int, len(firsts))
	var steps []int32
	for i, slot := range firsts {
		start := len(steps)
		for steps = append(steps, slot); len(steps)-start < t.Steps && links[slot] >= 0; steps = append(steps, slot) {
			slot = links[slot]
		}
		if lasts[i], ends[i] = slot, len(steps); len(discounts) == 0 {
			continue
		}
		if discounts[i] = 0; links[slot] != device.Terminal {
			discounts[i] = device.DiscountOf(t.Gamma, len(steps)-start)
		}
	}
	if err := s.gatherAt(lasts, t.Lasts...); err != nil || t.Rewards.Width == 0 {
		return err
	}
	rewards := t.Rewards
	rewards.Batch = device.HostSpan(elem.Make(len(steps) * rewards.Width))
	if err := s.gatherAt(steps, rewards); err != nil {
		return err
	}
	array := func(rows int, span device.Span) device.Array {
		return device.Array{DType: t.RewardDType, Shape: []int{rows, rewards.Width / t.RewardDType.Size()}, Span: span}
	}
	return s.Discount(array(len(firsts), t.Rewards.Batch), array(len(steps), rewards.Batch), ends, t.Gamma)
}

// gatherAt is Gather, with some slots for the columns that have none.
func (s *stream) gatherAt(slots []int32, columns ...device.Column) error {
	columns = slices.Clone(columns)
	for i := range columns {
		if columns[i].Slots == nil && columns[i].Extents == nil {
			columns[i].Slots = slots
		}
	}
	return s.Gather(columns)
}
