//go:build cuda

package gpu

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// frameBatch is FrameBatch in kernels/match.cuh. stacks, stored and previous are offsets of lists that follow it in the upload.
type frameBatch struct {
	width, depth, perRow, storedRows, ring uint64
	stacks, stored, previous               uint64
	differs, words                         uint64
}

// Match has the kernel set a bit for each pair of frames that differ. Only those bits are downloaded,
// and the host picks each frame's first equal candidate from them.
func (s *stream) Match(f device.Frames, matches []int16) error {
	perRow := f.PerRow()
	frames, words := len(f.Previous)*perRow, divideUp(2*perRow, 32)
	if frames == 0 {
		return nil
	}
	if err := s.checkFrames(&f); err != nil {
		return err
	}
	size := 4 * frames * words
	if err := s.scratch.grow(&s.partials, size); err != nil {
		return err
	}
	if err := s.pinned.grow(&s.readBack, size); err != nil {
		return err
	}
	differs := s.card.span(s.partials.address, size)
	if err := s.compare(&f, differs, words); err != nil {
		return err
	}
	if err := s.copyOut(s.readBack.slice(0, size), differs.Address); err != nil {
		return err
	}
	if err := s.Wait(); err != nil {
		return err
	}
	bits := elem.View[uint32](s.readBack.host)
	for i := range frames {
		matches[i] = firstEqual(bits[i*words:], i%perRow, perRow, f.Previous[i/perRow] >= 0)
	}
	return nil
}

// firstEqual returns the first candidate that equals a frame, which is the first whose bit is clear. The candidates are
// the earlier frames of its row and, numbered from perRow, those of the previous row.
func firstEqual(differs []uint32, frame, perRow int, hasPrevious bool) int16 {
	for candidate := range 2 * perRow {
		compared := candidate < frame || hasPrevious && candidate >= perRow
		if compared && differs[candidate/32]>>(candidate%32)&1 == 0 {
			return int16(candidate)
		}
	}
	return device.NoMatch
}

// compare queues the kernel that sets the bits.
func (s *stream) compare(f *device.Frames, differs device.Span, words int) error {
	stacks, offsets := make([]uint64, len(f.Stacks)), f.Ring.Address|uint64(f.Width)
	for i, stack := range f.Stacks {
		stacks[i], offsets = stack.Address, offsets|stack.Address
	}
	b := frameBatch{
		width: uint64(f.Width), depth: uint64(f.Depth), perRow: uint64(f.PerRow()), storedRows: uint64(len(f.Stored) / f.PerRow()),
		ring: f.Ring.Address, stacks: uint64(elem.Size[frameBatch]()), differs: differs.Address, words: uint64(words),
	}
	b.stored = b.stacks + uint64(8*len(stacks))
	b.previous = b.stored + uint64(4*len(f.Stored))
	if err := s.setDescriptors(elem.Bytes([]frameBatch{b}), elem.Bytes(stacks), elem.Bytes(f.Stored), elem.Bytes(f.Previous)); err != nil {
		return err
	}
	if err := s.zero(differs); err != nil {
		return err
	}
	unit := unitOf(offsets)
	units := len(f.Previous) * f.PerRow() * (f.Width / int(unit))
	return s.launch(s.card.kernels.match, units, s.descriptors.address, unit, uint64(units))
}

func (s *stream) checkFrames(f *device.Frames) error {
	for _, stack := range f.Stacks {
		if err := s.check(stack, len(f.Previous)*f.Depth*f.Width); err != nil {
			return err
		}
	}
	if last := int(slices.Max(f.Previous)); last >= len(f.Stored)/f.PerRow()+len(f.Previous) {
		return fault.Internal.Errorf("%s was given row %d as a previous one", s.card.name, last)
	}
	if len(f.Stored) == 0 {
		return nil
	}
	if lowest := slices.Min(f.Stored); lowest < 0 {
		return fault.Internal.Errorf("%s was given slot %d for a stored frame", s.card.name, lowest)
	}
	return s.check(f.Ring, (int(slices.Max(f.Stored))+1)*f.Width)
}
