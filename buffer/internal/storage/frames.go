package storage

import (
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Frames keeps stacked fields in a ring of their own, where the rows of a stream share their equal frames.
// A row has only the slots of its frames. Overwriting a frame displaces every row up to the last that uses it.
type Frames struct {
	ring            *rows.Ring
	columns         *column.List
	fields          []int // their columns, in the order in which a row lists their frames
	capacity, width int   // of the ring, in frames; of a frame, in bytes
	stack, perRow   int   // the frames of one field, and of one row
	// reach is the age, in frames stored since, at which a frame is no longer shared.
	// Without it a still image would tie the newest rows to the frame that is next to be overwritten.
	reach int

	frames *state.Column
	stored *state.Value[int64]   // frames ever stored; the next one's slot is this modulo the capacity
	used   *state.Array[int32]   // by row: the slots of its frames
	until  *state.Array[rows.ID] // by frame: the id after that of the last row that uses it
}

func newFrames(s *state.Set, ring *rows.Ring, d *schema.Frames, columns *column.List) *Frames {
	f := &Frames{ring: ring, columns: columns, capacity: *d.Capacity, stack: d.Stack, perRow: d.Stack * len(d.Fields)}
	for _, name := range d.Fields {
		f.fields = append(f.fields, columns.ByName[name])
	}
	size, _ := columns.All[f.fields[0]].Size()
	f.width = size / f.stack
	// A sixteenth of the ring, but in a small one enough for a few hundred streams to take turns.
	// A row's own new frames must never overwrite the ones that it shares.
	f.reach = min(f.capacity-f.perRow, max(f.capacity/16, min(f.capacity/4, 256*f.perRow), f.perRow))

	f.stored, f.used = state.NewCount[int64](s, effect.NextFrame), state.NewWideArray[int32](ring.Domain, "_frames", f.perRow)
	slots := state.NewDomain(s, f.capacity, func() (first, count int) { return 0, f.inUse() })
	f.frames, f.until = state.NewColumn(slots, "_frame", f.width), state.NewArray[rows.ID](slots, "")
	return f
}

// inUse returns how many of the ring's slots have ever had a frame.
func (f *Frames) inUse() int { return int(min(f.stored.Get(), int64(f.capacity))) }

func (f *Frames) of(row rows.Slot) []int32 { return f.used.Values()[int(row)*f.perRow:][:f.perRow] }

func (f *Frames) read(tx *state.Tx, field int, of []rows.Slot, into device.Span) error {
	slots, err := device.Scratch[int32](tx.Work, len(of)*f.stack)
	if err != nil {
		return err
	}
	first := slices.Index(f.fields, field) * f.stack
	for i, row := range of {
		if stack := slots[i*f.stack:][:f.stack]; row != rows.None {
			copy(stack, f.of(row)[first:])
		} else {
			rows.Fill(stack, -1)
		}
	}
	tx.Read(f.frames.With(slots, into))
	return nil
}

// eachUse visits every frame of every row, oldest row first, until visit fails.
func (f *Frames) eachUse(visit func(id rows.ID, frame int32) error) error {
	for id, next := f.ring.Bounds(); id < next; id++ {
		for _, frame := range f.of(f.ring.Slot(id)) {
			if frame < 0 || int(frame) >= f.inUse() {
				return fault.Malformed.Errorf("row %d uses frame %d of %d", id, frame, f.inUse())
			}
			if err := visit(id, frame); err != nil {
				return err
			}
		}
	}
	return nil
}

// Rebuild implements rows.Keeper.
func (f *Frames) Rebuild() error {
	return f.eachUse(func(id rows.ID, frame int32) error {
		f.until.Set(frame, id+1)
		return nil
	})
}

// Check implements rows.Keeper.
func (f *Frames) Check() error {
	return f.eachUse(func(id rows.ID, frame int32) error {
		if f.until.At(frame) <= id {
			return fmt.Errorf("frame %d could be overwritten while row %d uses it", frame, id)
		}
		return nil
	})
}
