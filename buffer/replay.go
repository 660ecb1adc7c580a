package buffer

import (
	"math"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// largestCount is more than any real counter reaches. Nothing beyond it is replayed, and so nothing beyond it is journaled.
const largestCount = 1 << 62

// overcounted looks at the first four counters, which are counts. A table's others are floats.
func overcounted(counters []uint64) bool {
	return slices.Max(counters[:min(len(counters), 4)]) > largestCount
}

// Replay implements Resource. The table is of no use until Rebuild.
func (t *Table) Replay(work *device.Work, change effect.Change) error {
	c := change.Counters
	if len(c) != 6 || overcounted(c) || c[0] > c[1] || c[1]-c[0] > uint64(t.capacity) {
		return t.errorf(fault.Malformed, "counters %v do not fit a capacity of %d", c, t.capacity)
	}
	t.oldest, t.next, t.nextFrame = rowID(c[0]), rowID(c[1]), int64(c[3])
	t.balance, t.maxPriority = math.Float64frombits(c[4]), float32(math.Float64frombits(c[5]))
	if math.IsNaN(t.balance) || math.IsInf(t.balance, 0) || !soundPriority(t.maxPriority) {
		return t.errorf(fault.Malformed, "the balance is %v and the largest priority %v", t.balance, t.maxPriority)
	}
	t.sampled.Store(max(t.sampled.Load(), int64(c[2])))
	for _, w := range change.Writes {
		for _, column := range w.Columns {
			if err := t.replayColumn(work, w.Slots, column); err != nil {
				return err
			}
		}
	}
	return work.Wait()
}

func (t *Table) replayColumn(work *device.Work, slots []int32, values effect.Column) error {
	if i := slices.IndexFunc(t.notes, func(n note) bool { return n.name == values.Name }); i >= 0 {
		n := t.notes[i]
		if err := t.checkReplayed(slots, t.capacity, values, n.width); err != nil {
			return err
		}
		for i, slot := range slots {
			if slot >= 0 {
				n.load(slot, values.Data[i*n.width:])
			}
		}
		return nil
	}
	if values.Name == frameColumn && t.frames != nil {
		return t.replayRing(work, t.frames.column(slots, device.Span{}), t.frames.capacity, values)
	}
	i := t.byName[values.Name] - firstField
	if i < 0 || i >= len(t.fields) || t.fields[i].stack >= 0 {
		return t.errorf(fault.Malformed, "there is no stored column %.300q", values.Name)
	}
	return t.replayRing(work, t.ringColumn(&t.fields[i], slots, device.Span{}), t.capacity, values)
}

func (r *resource) replayRing(work *device.Work, column device.Column, capacity int, values effect.Column) error {
	if err := r.checkReplayed(column.Slots, capacity, values, column.Width); err != nil {
		return err
	}
	column.Batch = device.HostSpan(values.Data)
	return work.Scatter([]device.Column{column})
}

func (r *resource) checkReplayed(slots []int32, capacity int, values effect.Column, width int) error {
	if len(values.Data)%width != 0 || len(values.Data)/width != len(slots) {
		return r.errorf(fault.Malformed, "column %q has %d bytes for %d slots of %d", values.Name, len(values.Data), len(slots), width)
	}
	if slices.ContainsFunc(slots, func(slot int32) bool { return slot < -1 || int(slot) >= capacity }) {
		return r.errorf(fault.Malformed, "column %q has a slot outside the capacity of %d", values.Name, capacity)
	}
	return nil
}

// Rebuild ends a replay. It takes the min_size and rate_limit of the latest definition, and works out
// all that follows from the rows: links, windows, the use of frames and the tree.
func (t *Table) Rebuild(latest *schema.Table) error {
	t.setFlow(latest)
	if t.streams == nil && t.tree == nil {
		return nil
	}
	at := t.cursor()
	for id := t.oldest; id < t.next; id++ {
		slot := at.slot(id)
		if t.streams != nil {
			if step := t.streams.rows[slot].step; uint64(step) > uint64(id) {
				return t.errorf(fault.Malformed, "row %d is at step %d of its stream", id, step)
			}
			t.link(id, slot, t.streams.rows[slot])
			t.streams.commit()
		}
		if t.prioritized && !soundPriority(t.priority[slot]) {
			return t.errorf(fault.Malformed, "row %d has the priority %v", id, t.priority[slot])
		}
		if err := t.reclaimFrames(id, slot); err != nil {
			return err
		}
		if t.touch(slot); t.tree != nil {
			t.weigh(t.touched)
			t.touched = t.touched[:0]
		}
	}
	if t.tree != nil {
		t.tree.Rebuild()
	}
	return nil
}

func (t *Table) reclaimFrames(id rowID, slot int32) error {
	if t.frames == nil {
		return nil
	}
	for _, frame := range t.frames.of(slot) {
		if frame < 0 || int(frame) >= t.frames.capacity || int64(frame) >= t.nextFrame {
			return t.errorf(fault.Malformed, "row %d uses frame %d of %d", id, frame, min(int64(t.frames.capacity), t.nextFrame))
		}
		t.frames.until[frame] = id + 1
	}
	return nil
}
