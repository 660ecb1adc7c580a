package state

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// Domain is a range of slots that arrays and columns share, such as a table's rows or its frames.
type Domain struct {
	set       *Set
	slots     int
	used      func() (first, count int)
	stored    []storedColumn
	undoBytes int
}

// storedColumn is a named array or a column, as dump and replay see it.
type storedColumn struct {
	name  string
	width int
	// read returns the slots' values, which are there after the work's next Wait.
	read   func(work *device.Work, slots []int32) ([]byte, error)
	replay func(work *device.Work, slots []int32, data []byte) error
	has    func(slot int32) bool // nil if every slot has a value
}

// appendTo adds to some writes the values of those slots that have one.
func (c storedColumn) appendTo(writes []effect.Write, work *device.Work, slots []int32) ([]effect.Write, error) {
	if c.has != nil {
		picked, err := device.Scratch[int32](work, len(slots))
		if err != nil {
			return writes, err
		}
		copy(picked, slots)
		if slots = slices.DeleteFunc(picked, func(slot int32) bool { return !c.has(slot) }); len(slots) == 0 {
			return writes, nil
		}
	}
	data, err := c.read(work, slots)
	return appendColumn(writes, slots, effect.Column{Name: c.name, Data: data}), err
}

// NewDomain declares some slots. A dump copies those that used names: count of them from first on, wrapping round.
// It is not called if nothing in the domain is stored.
func NewDomain(s *Set, slots int, used func() (first, count int)) *Domain {
	d := &Domain{set: s, slots: slots, used: used}
	s.domains = append(s.domains, d)
	return d
}

// UndoBytes is about how much the Go heap grows for each slot that a transaction changes in all the domain's arrays.
func (d *Domain) UndoBytes() int { return d.undoBytes }

// AddUndoBytes counts towards UndoBytes what a member other than an array saves for each slot.
func (d *Domain) AddUndoBytes(bytes int) { d.undoBytes += bytes }

// Len returns the number of slots.
func (d *Domain) Len() int { return d.slots }

// Range fills slots with those that follow each other from first on, wrapping round.
func (d *Domain) Range(first int, slots []int32) {
	for ; len(slots) > 0; first = 0 {
		straight := slots[:min(len(slots), d.slots-first)]
		for i := range straight {
			straight[i] = int32(first + i)
		}
		slots = slots[len(straight):]
	}
}

// partBytes bounds a part of a dump, and so the time for which it holds the lock.
const partBytes = 1 << 20

// slotBytes is what one slot adds to a part.
func (d *Domain) slotBytes() int {
	bytes := 4
	for _, c := range d.stored {
		bytes += c.width
	}
	return bytes
}

// LargestSlot returns the most that one slot adds to a part.
func (s *Set) LargestSlot() (bytes int) {
	for _, d := range s.domains {
		bytes = max(bytes, d.slotBytes())
	}
	return bytes
}

// Dump emits the stored state in parts, each of which is copied within a call of locked.
//
// It copies the slots that are in use when it starts. The parts are not consistent with each other:
// whatever changes meanwhile is in the journal, which is replayed on top.
func (s *Set) Dump(work *device.Work, locked func(func() error) error, emit func(effect.Change) error) error {
	part := func(copyPart func(*effect.Change) error) error {
		defer work.Reset()
		var change effect.Change
		err := locked(func() error {
			change.Counters = s.saveCounters()
			return copyPart(&change)
		})
		if err := cmp.Or(err, work.Wait()); err != nil {
			return err
		}
		return emit(change)
	}
	firsts, counts := make([]int, len(s.domains)), make([]int, len(s.domains))
	err := part(func(*effect.Change) error {
		for i, d := range s.domains {
			if len(d.stored) > 0 {
				firsts[i], counts[i] = d.used()
			}
		}
		return nil
	})
	for i, d := range s.domains {
		step := max(1, partBytes/d.slotBytes())
		for done := 0; done < counts[i] && err == nil; done += step {
			err = part(func(change *effect.Change) error {
				return d.dump(work, (firsts[i]+done)%d.slots, min(step, counts[i]-done), change)
			})
		}
	}
	return err
}

func (d *Domain) dump(work *device.Work, first, n int, into *effect.Change) error {
	slots, err := device.Scratch[int32](work, n)
	if err != nil {
		return err
	}
	d.Range(first, slots)
	for _, c := range d.stored {
		if into.Writes, err = c.appendTo(into.Writes, work, slots); err != nil {
			return err
		}
	}
	return nil
}

// Replay applies a change from a dump or a journal, whose counters the caller has checked.
// Nothing else may be using the set.
func (s *Set) Replay(work *device.Work, change effect.Change) error {
	for i, c := range s.counters {
		if c.load != nil {
			c.load(change.Counters[i])
		}
	}
	for _, w := range change.Writes {
		for _, values := range w.Columns {
			if err := s.replayColumn(work, w.Slots, values); err != nil {
				return err
			}
		}
	}
	return work.Wait()
}

func (s *Set) replayColumn(work *device.Work, slots []int32, values effect.Column) error {
	for _, d := range s.domains {
		for _, c := range d.stored {
			switch {
			case c.name != values.Name:
			case len(values.Data)%c.width != 0 || len(values.Data)/c.width != len(slots):
				return fault.Malformed.Errorf("column %q has %d bytes for %d slots of %d", c.name, len(values.Data), len(slots), c.width)
			case slices.ContainsFunc(slots, func(slot int32) bool { return slot < -1 || int(slot) >= d.slots }):
				return fault.Malformed.Errorf("column %q has a slot outside the capacity of %d", c.name, d.slots)
			default:
				return c.replay(work, slots, values.Data)
			}
		}
	}
	return fault.Malformed.Errorf("there is no stored column %.300q", values.Name)
}
