//go:build cuda

package gpu

import (
	"cmp"
	"math"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Draw uploads only a descriptor for each column. With transitions, a first launch leaves their last slots in s.partials.
func (s *stream) Draw(d device.Draw) error {
	defer s.mover.reset()
	if err := s.checkDraw(&d); err != nil {
		return err
	}
	drawn := slotList{choice: firstSteps, length: d.Rows, highest: d.Capacity - 1}
	if err := s.addColumns(d.Columns, drawn, false); err != nil {
		return err
	}
	walks := d.Steps > 0 && d.Rows > 0
	if drawn.choice = lastSteps; walks {
		if err := cmp.Or(s.addColumns(d.Lasts, drawn, false), s.scratch.grow(&s.partials, 4*d.Rows)); err != nil {
			return err
		}
	}
	table, err := s.sendColumns(false)
	if err == nil && walks {
		err = s.walk(&d)
	}
	pieces := max(s.mover.tiles*blockThreads, d.IDs.Size/8)
	if err != nil || pieces == 0 {
		return err
	}
	return s.launch(s.card.kernels.draw, pieces, table, uint64(len(s.mover.columns)), uint64(s.mover.tiles),
		uint64(d.Rows), uint64(d.Key), uint64(d.Count), uint64(d.First), uint64(d.Capacity), s.partials.address,
		uint64(d.FirstID), addressOf(d.IDs))
}

func (s *stream) walk(d *device.Draw) error {
	rewards, width := &d.Rewards, 0
	if rewards.Width > 0 {
		width = rewards.Width / d.RewardDType.Size()
	}
	return s.launch(s.card.kernels.walk, d.Rows*max(width, 1),
		uint64(d.Rows), uint64(d.Key), uint64(d.Count), uint64(d.First), uint64(d.Capacity),
		d.Links.Address, uint64(d.Steps), math.Float64bits(d.Gamma), s.partials.address, addressOf(d.Discounts),
		uint64(d.RewardDType), uint64(width), rewards.Ring.Address, uint64(rewards.Stride), rewards.Batch.Address)
}

// checkDraw checks all but the columns that are gathered.
func (s *stream) checkDraw(d *device.Draw) error {
	if d.Count < 1 || d.Count > d.Capacity || d.First < 0 || d.First >= d.Capacity || d.Steps > device.MaxSteps {
		return fault.Internal.Errorf("%s was asked for %d steps from %d rows, which start in slot %d of %d",
			s.card.name, d.Steps, d.Count, d.First, d.Capacity)
	}
	var ids, links, rewards, discounts error
	if d.IDs.Size > 0 {
		ids = s.check(d.IDs, 8*d.Rows)
	}
	if d.Steps > 0 {
		links = s.check(d.Links, 4*d.Capacity)
	}
	if d.Rewards.Width > 0 {
		rewards = s.checkColumn(d.Rewards, slotList{length: d.Rows, highest: d.Capacity - 1})
	}
	if d.Discounts.Size > 0 {
		discounts = s.check(d.Discounts, 4*d.Rows)
	}
	return cmp.Or(ids, links, rewards, discounts)
}

// addressOf returns 0 for an empty span, which tells a kernel to leave that output out.
func addressOf(span device.Span) uint64 {
	if span.Size == 0 {
		return 0
	}
	return span.Address
}
