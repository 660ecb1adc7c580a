package storage

import (
	"log/slog"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Axis keeps some ragged fields, each in a ring of steps. The rows' steps lie end to end in the order of their ids, and a row
// may wrap round. Overwriting a step displaces its row and every older one.
type Axis struct {
	Name          string
	Capacity, Max int
	Length        int // the column of its _length

	set      *state.Set
	ring     *rows.Ring
	fields   map[int]*state.Column // by column
	order    []int                 // those columns
	stored   *state.Cell[int64]    // steps ever stored; the next one's slot is this modulo the capacity
	extents  *state.Array[extent]  // by row
	overflow *overflow
}

// ExtentPrefix and an axis's name are the name under which the rows' extents are stored.
const ExtentPrefix = "_extent."

// extent is a row's steps, numbered as Axis.stored counts them.
type extent struct{ start, length int64 }

func newAxis(s *state.Set, ring *rows.Ring, definition schema.Axis, length int, columns *column.List, log *slog.Logger) *Axis {
	name := columns.All[length].Axis
	a := &Axis{
		Name: name, Capacity: *definition.Capacity, Max: *definition.Max, Length: length,
		set: s, ring: ring, fields: map[int]*state.Column{}, order: columns.All[length].Of,
		stored: state.NewCell[int64](s, "_steps."+name), extents: state.NewArray[extent](ring.Domain, ExtentPrefix+name),
	}
	steps := state.NewDomain(s, a.Capacity, func() (first, count int) { return a.slotOf(a.stored.Get() - int64(a.Used())), a.Used() })
	for _, i := range a.order {
		field := &columns.All[i]
		width, _ := field.Size()
		a.fields[i] = state.NewColumns(steps, width, state.Place{Name: field.Name, Width: width, Bools: field.DType == tensor.Bool})[0]
	}
	a.overflow = newOverflow(s, ring, sideRing{
		name: "ragged." + name, suffix: ".axis." + name, capacity: a.Capacity,
		usable: func(capacity int) int { return capacity }, growth: func() float64 { return float64(a.Max) },
	}, log)
	return a
}

func (a *Axis) slotOf(step int64) int { return int(step % int64(a.Capacity)) }

// Used returns how many steps the rows take, with those of removed rows that the ring has yet to pass.
func (a *Axis) Used() int {
	if oldest, next := a.ring.Bounds(); oldest < next {
		return a.UsedFrom(a.ring.Slot(oldest))
	}
	return 0
}

// UsedFrom is Used for a row and those after it.
func (a *Axis) UsedFrom(row rows.Slot) int { return int(a.stored.Get() - a.extents.At(row).start) }

// Len returns a row's length, or 0 for None.
func (a *Axis) Len(row rows.Slot) int {
	if row == rows.None {
		return 0
	}
	return int(a.extents.At(row).length)
}

// Steps returns the sum of some rows' lengths.
func (a *Axis) Steps(slots []rows.Slot) (steps int) {
	for _, row := range slots {
		steps += a.Len(row)
	}
	return steps
}

// Get implements rows.Values for the axis's _length.
func (a *Axis) Get(slots []rows.Slot, into []byte) {
	lengths := elem.View[int64](into)
	for i := range lengths {
		lengths[i] = int64(a.Len(slots[i]))
	}
}

// runs returns where the steps of some rows lie. For None it gives a run at -1, whose length is from length.
func (a *Axis) runs(work *device.Work, slots []rows.Slot, length func(i int) int) ([]device.Extent, error) {
	runs, err := device.Scratch[device.Extent](work, 2*len(slots))
	if err != nil {
		return nil, err
	}
	runs = runs[:0]
	add := func(slot, count int) {
		switch last := len(runs) - 1; {
		case count == 0:
		case slot > 0 && last >= 0 && runs[last].Slot >= 0 && int(runs[last].Slot)+int(runs[last].Count) == slot:
			runs[last].Count += int32(count)
		default:
			runs = append(runs, device.Extent{Slot: int32(slot), Count: int32(count)})
		}
	}
	for i, row := range slots {
		if row == rows.None {
			add(-1, length(i))
			continue
		}
		first, count := a.slotOf(a.extents.At(row).start), a.Len(row)
		straight := min(count, a.Capacity-first)
		add(first, straight)
		add(0, count-straight)
	}
	return runs, nil
}

// read adds a field to the next gather. A row that is None in having, and not in slots, gives zeros at its length.
func (a *Axis) read(tx *state.Tx, field int, slots, having []rows.Slot, into device.Span) error {
	runs, err := a.runs(tx.Work, having, func(i int) int { return a.Len(slots[i]) })
	if len(runs) > 0 {
		tx.Read(a.fields[field].WithExtents(runs, into))
	}
	return err
}

// write queues the fields that a batch has. Its _length must be that of the rows in slots, wherever those are not None.
func (a *Axis) write(tx *state.Tx, in column.Batch, slots []rows.Slot) error {
	if !in.Has(a.Length) {
		return nil
	}
	lengths := elem.View[int64](in[a.Length].Host)
	runs, err := a.runs(tx.Work, slots, func(i int) int { return int(lengths[i]) })
	if len(runs) == 0 {
		return err
	}
	extents, err := a.set.Extents(tx, runs)
	for _, field := range a.order {
		if err == nil && in.Has(field) {
			err = a.fields[field].WriteExtents(tx, extents, in[field].Span)
		}
	}
	return err
}

// axisBatch is the Sharer of an axis, though its rows share nothing. Storage.Write stores their values.
type axisBatch struct {
	*Axis
	lengths []int64
}

func (b axisBatch) Place(row int, slot rows.Slot) (displaced rows.ID) {
	start := b.stored.Get()
	b.extents.Set(slot, extent{start, b.lengths[row]})
	b.stored.Set(start + b.lengths[row])
	for id, next := b.ring.Bounds(); id < next; id++ {
		if old := b.ring.Slot(id); b.ring.Has(old) {
			if b.UsedFrom(old) <= b.Capacity {
				break
			}
			displaced = id + 1
		}
	}
	return displaced
}

// Write refuses a count of steps that a replay would.
func (b axisBatch) Write(*state.Tx) error {
	if b.stored.Get() > rows.MostCounted {
		return fault.Conflict.Errorf("the axis %q cannot count beyond %d", b.Name, int64(rows.MostCounted))
	}
	return nil
}

// Rebuild implements rows.Keeper.
func (a *Axis) Rebuild() error {
	if err := a.overflow.rebuild(); err != nil {
		return err
	}
	return a.Check()
}

// Check implements rows.Keeper.
func (a *Axis) Check() error {
	stored := a.stored.Get()
	if stored < 0 || stored > rows.MostCounted {
		return fault.Malformed.Errorf("the axis %q has stored %d steps", a.Name, stored)
	}
	free := max(0, stored-int64(a.Capacity))
	for slots := range rows.Chunks(a.ring) {
		for _, slot := range slots {
			e := a.extents.At(slot)
			if e.start < free || e.length < 0 || e.length > int64(a.Max) || e.start > stored-e.length {
				return fault.Malformed.Errorf("row %d has %d steps of the axis %q from step %d on, and those from %d to %d are free",
					a.ring.ID(slot), e.length, a.Name, e.start, free, stored)
			}
			free = e.start + e.length
		}
	}
	return a.overflow.check()
}
