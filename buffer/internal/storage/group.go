package storage

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// group keeps some stacked fields in a ring of their own, where the rows of a stream share their equal frames.
// A row has only the slots of its frames. Overwriting a frame displaces every row up to the last that uses it.
type group struct {
	definition      *schema.FrameGroup
	ring            *rows.Ring
	columns         *column.List
	fields          []int // their columns, in the order in which a row lists their frames
	indexed         column.FrameColumns
	capacity, width int // of the ring, in frames; of a frame, in bytes
	stack, perRow   int // the frames of one field, and of one row
	leastReach      int // the definition's Reach, however few the streams
	layout          layout

	frames   *state.Column
	stored   counter               // frames ever stored; the next one's slot is this modulo the capacity
	used     *state.Array[int32]   // by row: the slots of its frames
	until    *state.Array[rows.ID] // by frame: the id after that of the last row that uses it
	overflow *overflow
}

// mostFree keeps the description of a table quick, however large its rings are.
const mostFree = 1 << 16

// counter is a stored count. The first group's is one of the table's counters, and the others' are cells.
type counter interface {
	Get() int64
	Set(int64)
}

func newGroup(s *state.Set, ring *rows.Ring, all schema.Frames, number int, columns *column.List, log *slog.Logger) *group {
	d, suffix := &all[number], all.Suffix(number)
	g := &group{definition: d, ring: ring, columns: columns, indexed: columns.Frames.Of(number), capacity: *d.Capacity, stack: d.Stack, perRow: d.PerRow()}
	for _, name := range d.Fields {
		g.fields = append(g.fields, columns.ByName[name])
	}
	g.width, _ = columns.All[g.indexed.Sent].Size()
	g.leastReach, g.layout = d.Reach(g.capacity, 0), newLayout(d, columns.All[g.fields[0]].Spec)

	if number == 0 {
		g.stored = state.NewCount[int64](s, effect.NextFrame)
	} else {
		g.stored = state.NewCell[int64](s, "_frame_count"+suffix)
	}
	g.used = state.NewWideArray[int32](ring.Domain, "_frames"+suffix, g.perRow)
	slots := state.NewDomain(s, g.capacity, func() (first, count int) { return 0, g.inUse() })
	g.frames, g.until = state.NewColumn(slots, "_frame"+suffix, g.width), state.NewArray[rows.ID](slots, "")
	g.overflow = newOverflow(s, ring, sideRing{
		name: "frames (" + strings.Join(d.Fields, ", ") + ")", suffix: suffix, capacity: g.capacity,
		usable: func(capacity int) int { return capacity - d.Reach(capacity, 0) }, growth: g.newFramesPerRow,
	}, log)
	return g
}

// ageAfter returns how many frames come after the one in a slot, once some number have been stored.
func (g *group) ageAfter(stored int64, frame int32) int64 {
	return (stored - 1 - int64(frame)) % int64(g.capacity)
}

// newFramesPerRow returns at least the mean number of frames that the rows now held have stored.
// That leaves out what the oldest share with rows that are gone, which grows with the streams and not with the rows.
func (g *group) newFramesPerRow() float64 {
	for id, next := g.ring.Bounds(); id < next; id++ {
		if slot := g.ring.Slot(id); g.ring.Has(slot) {
			since := int64(g.capacity)
			for _, frame := range g.of(slot) {
				since = min(since, g.ageAfter(g.stored.Get(), frame))
			}
			return float64(since+int64(g.perRow)) / float64(next-id)
		}
	}
	return float64(g.perRow)
}

// inUse returns how many of the ring's slots have ever had a frame.
func (g *group) inUse() int { return int(min(g.stored.Get(), int64(g.capacity))) }

// free returns how many frames the ring can store before it displaces a row, counting no further than mostFree.
func (g *group) free() (count int) {
	oldest, _ := g.ring.Bounds()
	for at := g.stored.Get(); count < min(g.capacity, mostFree); at, count = at+1, count+1 {
		if g.until.At(int32(at%int64(g.capacity))) > oldest {
			break
		}
	}
	return count
}

func (g *group) of(row rows.Slot) []int32 { return g.used.Values()[int(row)*g.perRow:][:g.perRow] }

func (g *group) read(tx *state.Tx, field int, of []rows.Slot, into device.Span) error {
	slots, err := device.Scratch[int32](tx.Work, len(of)*g.stack)
	if err != nil {
		return err
	}
	first := slices.Index(g.fields, field) * g.stack
	for i, row := range of {
		if stack := slots[i*g.stack:][:g.stack]; row != rows.None {
			copy(stack, g.of(row)[first:])
		} else {
			rows.Fill(stack, -1)
		}
	}
	if into, err = g.layout.joinAfterGather(tx, len(of), into); err == nil {
		tx.Read(g.frames.With(slots, into))
	}
	return err
}

// eachUse visits every frame of every row that is held, oldest row first, until visit fails.
func (g *group) eachUse(visit func(id rows.ID, frame int32) error) error {
	for id, next := g.ring.Bounds(); id < next; id++ {
		slot := g.ring.Slot(id)
		if !g.ring.Has(slot) {
			continue
		}
		for _, frame := range g.of(slot) {
			if frame < 0 || int(frame) >= g.inUse() {
				return fault.Malformed.Errorf("row %d uses frame %d of %d", id, frame, g.inUse())
			}
			if err := visit(id, frame); err != nil {
				return err
			}
		}
	}
	return nil
}

// Rebuild implements rows.Keeper.
func (g *group) Rebuild() error {
	if stored := g.stored.Get(); stored < 0 || stored > rows.MostCounted {
		return fault.Malformed.Errorf("the ring of %s has stored %d frames", g.overflow.name, stored)
	}
	return g.eachUse(func(id rows.ID, frame int32) error {
		g.until.Set(frame, id+1)
		return nil
	})
}

// Check implements rows.Keeper.
func (g *group) Check() error {
	return g.eachUse(func(id rows.ID, frame int32) error {
		if g.until.At(frame) <= id {
			return fmt.Errorf("frame %d could be overwritten while row %d uses it", frame, id)
		}
		return nil
	})
}
