// Package storage keeps the bytes of a table's fields on its device.
package storage

import (
	"cmp"
	"log/slog"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Storage has each field packed into its row, kept as frames, or on a ragged axis.
type Storage struct {
	// Frames is nil unless some fields are kept as frames.
	Frames    *Frames
	Axes      []*Axis         // in the order of their names
	axes      []*Axis         // by column; nil where it is no ragged field and no _length
	packed    []*state.Column // by column; nil where it is no packed field
	groups    []*group        // by column; nil where it is no stacked field
	any       *state.Column
	overflows []*overflow // one for each side ring
}

// New declares the storage of a table's rows. The ring is nil for a pool, which has no side rings.
// It warns on log when one of those first evicts a row early.
func New(s *state.Set, slots *state.Domain, ring *rows.Ring, definition *schema.Table, columns *column.List, log *slog.Logger) *Storage {
	st := &Storage{packed: make([]*state.Column, len(columns.All)), axes: make([]*Axis, len(columns.All))}
	if places, stride := pack(columns.Fields); len(places) > 0 {
		for i, c := range state.NewColumns(slots, stride, places...) {
			st.packed[columns.ByName[places[i].Name]], st.any = c, c
		}
	}
	if definition.Frames != nil {
		st.Frames, st.groups = &Frames{}, make([]*group, len(columns.All))
	}
	for number := range definition.Frames {
		g := newGroup(s, ring, definition.Frames, number, columns, log)
		st.Frames.groups, st.overflows, st.any = append(st.Frames.groups, g), append(st.overflows, g.overflow), g.frames
		for _, field := range g.fields {
			st.groups[field] = g
		}
	}
	for _, length := range columns.Lengths {
		a := newAxis(s, ring, definition.Ragged[columns.All[length].Axis], length, columns, log)
		st.Axes, st.overflows, st.axes[length] = append(st.Axes, a), append(st.overflows, a.overflow), a
		for field, c := range a.fields {
			st.axes[field], st.any = a, c
		}
	}
	return st
}

// pack lays the fields of a row side by side, so that a small row costs few cache misses.
//
// It orders them by the alignment that their widths allow, which aligns them all with no gaps, and pads
// the row to a rounder size where that costs at most a sixth more. Among equals the next fields come last,
// so that an n-step transition reads fewer cache lines of each step.
func pack(fields []column.Column) (places []state.Place, stride int) {
	least := 1 // the alignment that a row must have
	takenLast := func(f column.Column) int { return int(f.Role & column.Next) }
	for _, f := range slices.SortedStableFunc(slices.Values(fields), func(a, b column.Column) int { return takenLast(a) - takenLast(b) }) {
		if width, _ := f.Size(); f.Role&column.Stacked == 0 && !f.IsRagged() {
			places, least = append(places, state.Place{Name: f.Name, Width: width, Bools: f.DType == tensor.Bool}), max(least, f.DType.Size())
		}
	}
	alignment := func(p state.Place) int { return min(p.Width&-p.Width, state.CacheLine) }
	slices.SortStableFunc(places, func(a, b state.Place) int { return cmp.Compare(alignment(b), alignment(a)) })
	width := 0
	for i := range places {
		places[i].Offset, width = width, width+places[i].Width
	}
	unit := state.CacheLine
	for unit > least && state.RoundUp(width, unit) > width+width/6 {
		unit /= 2
	}
	return places, state.RoundUp(width, unit)
}

// GPU returns the GPU that the fields are on, or nil for the host.
func (st *Storage) GPU() device.Device { return st.any.Span().GPU }

// Packed returns the column of a field, or nil if it is ragged or kept as frames.
func (st *Storage) Packed(field int) *state.Column { return st.packed[field] }

// Axis returns the axis of a ragged field or of a _length, given its column, and nil for any other.
func (st *Storage) Axis(column int) *Axis { return st.axes[column] }

// Read adds a field of some rows to the transaction's next Gather. A slot of None gives zeros, or no steps.
func (st *Storage) Read(tx *state.Tx, field int, slots []rows.Slot, into device.Span) error {
	return st.ReadSome(tx, field, slots, slots, into)
}

// ReadSome is Read with zeros for the rows that having, which is otherwise a copy of slots, has as None.
func (st *Storage) ReadSome(tx *state.Tx, field int, slots, having []rows.Slot, into device.Span) error {
	switch {
	case st.packed[field] != nil:
		tx.Read(st.packed[field].With(having, into))
		return nil
	case st.axes[field] != nil:
		return st.axes[field].read(tx, field, slots, having, into)
	}
	return st.groups[field].read(tx, field, having, into)
}

// WithAxes returns a Sharer that also places a batch's rows on the axes, by its _length tensors.
// It is given the Sharer of the batch's frames, or nil, and returns nil if the table has no side ring.
func (st *Storage) WithAxes(frames Sharer, in column.Batch) Sharer {
	if len(st.Axes) == 0 {
		return frames
	}
	all, _ := frames.(sharers)
	for _, a := range st.Axes {
		all = append(all, sideBatch{axisBatch{a, elem.View[int64](in[a.Length].Host)}, a.overflow})
	}
	return all
}

// Write queues the packed and the ragged fields that in holds. The slots must be distinct or None.
func (st *Storage) Write(tx *state.Tx, in column.Batch, slots []rows.Slot) error {
	for field, c := range st.packed {
		if c != nil && in.Has(field) {
			if err := c.Write(tx, slots, in[field].Span); err != nil {
				return err
			}
		}
	}
	for _, a := range st.Axes {
		if err := a.write(tx, in, slots); err != nil {
			return err
		}
	}
	return nil
}

// WritePicked is Write for some of a batch's rows: slots[i] takes row picks[i].
func (st *Storage) WritePicked(tx *state.Tx, in column.Batch, slots []rows.Slot, picks []int32) error {
	for field, c := range st.packed {
		if c != nil && in.Has(field) {
			if err := c.WritePicked(tx, slots, picks, in[field].Span); err != nil {
				return err
			}
		}
	}
	return nil
}
