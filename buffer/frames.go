package buffer

import (
	"github.com/replayring/replayring/internal/device"
)

// frames is a second ring, in which the rows of a stream share their equal frames.
type frames struct {
	ring            device.Span
	capacity, width int
	stack, perRow   int
	// reach is the age, in frames stored since, at which a frame is no longer shared. Overwriting a frame
	// evicts every row up to the last that uses it, so this bounds how many go early.
	reach int
	used  []int32 // perRow frame slots for each row slot
	until []rowID // by frame slot: the id after that of the last row that uses it

	oldUsed  undoLog[int32]
	oldUntil undoLog[rowID]
}

func planFrames(p *plan, t *Table) *frames {
	d := t.definition.Frames
	f := &frames{capacity: *d.Capacity, stack: d.Stack, perRow: d.Stack * len(d.Fields)}
	f.width = t.fields[t.byName[d.Fields[0]]-firstField].width / f.stack
	// A sixteenth of the ring, but in a small one enough for a few hundred streams to take turns.
	// A row's own new frames must never overwrite the ones that it shares.
	f.reach = min(f.capacity-f.perRow, max(f.capacity/16, min(f.capacity/4, 256*f.perRow), f.perRow))
	p.add(t.Home.Device, f.capacity, f.width, func(span device.Span) { f.ring = span })
	planSlice(p, t.Home.Host, t.capacity*f.perRow, &f.used)
	planSlice(p, t.Home.Host, f.capacity, &f.until)
	return f
}

func (f *frames) of(slot int32) []int32 { return f.used[int(slot)*f.perRow:][:f.perRow] }

func (f *frames) column(slots []int32, batch device.Span) device.Column {
	return device.Column{Ring: f.ring, Stride: f.width, Width: f.width, Slots: slots, Batch: batch}
}

// stacks returns the column that gathers one stacked field of some rows.
func (f *frames) stacks(work *device.Work, stack int, rows []int32, batch device.Span) (device.Column, error) {
	slots, err := device.Scratch[int32](work, len(rows)*f.stack)
	if err != nil {
		return device.Column{}, err
	}
	for i, row := range rows {
		into := slots[i*f.stack:][:f.stack]
		if row >= 0 {
			copy(into, f.of(row)[stack*f.stack:])
		} else {
			fill(into, -1)
		}
	}
	return f.column(slots, batch), nil
}

func fill[T any](values []T, value T) {
	for i := range values {
		values[i] = value
	}
}

// sharer stores a batch's frames. A frame that equals one in its own row, or in its stream's previous row,
// shares that one's slot. The table's device compares the bytes, so what comes back is exactly what was sent.
type sharer struct {
	table   *Table
	streams []int64
	stacks  []device.Span // the batch's stacked fields, where they were given
	matches []int16       // see device.Frames
	fresh   []int         // the frames to store, each as row × perRow + its number in the row
}

// newSharer waits for the table's device to find the matches.
func (tx *Tx) newSharer(t *Table, in Batch, streams []int64) (_ *sharer, err error) {
	f, work := t.frames, tx.Work
	s, batch := &sharer{table: t, streams: streams}, device.Frames{Width: f.width, Depth: f.stack, Ring: f.ring}
	for _, name := range t.definition.Frames.Fields {
		given := in[t.byName[name]].Span
		moved, err := work.Move(given, f.ring.GPU)
		if err != nil {
			return nil, err
		}
		s.stacks, batch.Stacks = append(s.stacks, given), append(batch.Stacks, moved)
	}
	if batch.Previous, err = device.Scratch[int32](work, len(streams)); err != nil {
		return nil, err
	}
	if s.matches, err = device.Scratch[int16](work, len(streams)*f.perRow); err != nil {
		return nil, err
	}
	if s.fresh, err = device.Scratch[int](work, len(streams)*f.perRow); err != nil {
		return nil, err
	}
	s.fresh = s.fresh[:0]
	s.findPreviousRows(&batch)
	stream, err := work.Stream(f.ring.GPU)
	if err != nil {
		return nil, err
	}
	return s, stream.Match(batch, s.matches)
}

// findPreviousRows fills in the batch's Stored and Previous.
func (s *sharer) findPreviousRows(batch *device.Frames) {
	latest := map[int64]int32{} // each stream's latest row, as device.Frames numbers them
	for _, stream := range s.streams {
		run, open := s.table.streams.open[stream]
		if _, seen := latest[stream]; open && !seen {
			latest[stream] = int32(len(latest))
			batch.Stored = append(batch.Stored, s.table.frames.of(run.last)...)
		}
	}
	stored := len(latest)
	for row, stream := range s.streams {
		previous, seen := latest[stream]
		if !seen {
			previous = -1
		}
		batch.Previous[row], latest[stream] = previous, int32(stored+row)
	}
}

// place chooses the frame slots of the batch's next row, evicting the rows whose frames it overwrites.
func (s *sharer) place(row int, slot int32) {
	t, f := s.table, s.table.frames
	var previous []int32 // nil if the row starts a run, and so shares nothing with the one before
	if run, open := t.streams.open[s.streams[row]]; open {
		previous = f.of(run.last)
	}
	own, newest := f.of(slot), t.nextFrame-1
	isYoung := func(frame int32) bool { return (newest-int64(frame))%int64(f.capacity) < int64(f.reach) }
	for i := range own {
		var frame int32
		switch match := int(s.matches[row*f.perRow+i]); {
		case match != device.NoMatch && match < f.perRow:
			frame = own[match]
		case match != device.NoMatch && previous != nil && isYoung(previous[match-f.perRow]):
			frame = previous[match-f.perRow]
		default:
			frame, s.fresh = t.takeFrameSlot(), append(s.fresh, row*f.perRow+i)
		}
		f.oldUsed.set(&own[i], frame)
		f.oldUntil.set(&f.until[frame], t.next+1)
	}
}

func (t *Table) takeFrameSlot() int32 {
	slot := int32(t.nextFrame % int64(t.frames.capacity))
	t.nextFrame++
	for t.oldest < t.frames.until[slot] {
		t.evict(t.slot(t.oldest))
	}
	return slot
}

// store queues the new frames, less any that their own batch has overwritten. It packs them where
// their stacks were given, so that a journal reads back only the new frames, and none that came from the host.
func (s *sharer) store(tx *Tx) error {
	t, f := s.table, s.table.frames
	fresh := s.fresh[max(0, len(s.fresh)-f.capacity):]
	sources, err := device.Scratch[int32](tx.Work, len(fresh)) // each frame's place in its stack
	if err != nil {
		return err
	}
	slots, err := device.Scratch[int32](tx.Work, len(fresh))
	if err != nil {
		return err
	}
	for which, stack := range s.stacks {
		n := 0
		for i, at := range fresh {
			if row, frame := at/f.perRow, at%f.perRow; frame/f.stack == which {
				sources[n] = int32(row*f.stack + frame%f.stack)
				slots[n] = int32((t.nextFrame - int64(len(fresh)-i)) % int64(f.capacity))
				n++
			}
		}
		if n == 0 {
			continue
		}
		packed, err := tx.Work.Alloc(stack.GPU, n*f.width)
		if err != nil {
			return err
		}
		pack := device.Column{Ring: stack, Stride: f.width, Width: f.width, Slots: sources[:n], Batch: packed}
		if err := tx.Work.Gather([]device.Column{pack}); err != nil {
			return err
		}
		if err := tx.write(&t.resource, frameColumn, f.column(slots[:n], packed)); err != nil {
			return err
		}
		slots = slots[n:]
	}
	return nil
}

func (f *frames) commit() {
	if f != nil {
		f.oldUsed.forget()
		f.oldUntil.forget()
	}
}

func (f *frames) undo() {
	if f != nil {
		f.oldUsed.undo()
		f.oldUntil.undo()
	}
}
