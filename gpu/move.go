//go:build cuda

package gpu

import (
	"math"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

const (
	widestUnit     = 16
	unitsPerThread = 4 // as in kernels/move.cuh
	tileUnits      = blockThreads * unitsPerThread
)

// column is Column in kernels/move.cuh. A unit is what a thread moves in one access, from 1 to 16 bytes,
// and a tile is the units that one block of threads moves at a time.
type column struct {
	firstTile           uint64
	ring, stride, batch uint64
	slots, picks        uint64
	unitsPerRow, units  uint64
	extents             uint32
	unitSize            uint8
	hasPicks, bools     bool
	choice              choice
}

// choice says where a column's slots come from.
type choice uint8

const (
	fromList choice = iota
	fromExtents
	firstSteps // the rows that a Draw draws
	lastSteps  // the last steps of their transitions
)

// mover builds the descriptors of one gather, scatter or draw, so that it takes one upload and one launch:
//
//	| sources that were in host memory | a column for each field | each distinct list of slots, extents or picks |
//
// The buffer may move when it grows, so an uploaded source's address is first an offset, and is fixed up at the end.
type mover struct {
	parts    [][]byte // of the upload
	carried  int      // bytes of the sources in it
	columns  []column
	relative []int // the columns whose source's address is still an offset in the upload
	slots    []int32
	lists    map[listKey]slotList
	tiles    int
}

// listKey identifies a slice of slots or extents by its address, so that columns which share one upload it once.
type listKey struct {
	first  *int32
	length int
	choice choice
}

type slotList struct {
	choice          choice
	start           int // in mover.slots, of a list or of extents
	length, extents int // the rows, and the extents that they lie in
	lowest, highest int
}

func (s *stream) Gather(columns []device.Column) error { return s.move(columns, false) }

func (s *stream) Scatter(columns []device.Column) error { return s.move(columns, true) }

func (s *stream) move(columns []device.Column, scatter bool) error {
	m := &s.mover
	defer m.reset()
	if err := s.addColumns(columns, slotList{}, scatter); err != nil || m.tiles == 0 {
		return err
	}
	table, err := s.sendColumns(scatter)
	if err != nil {
		return err
	}
	k := s.card.kernels.gather
	if scatter {
		k = s.card.kernels.scatter
	}
	return s.launch(k, m.tiles*blockThreads, table, uint64(len(m.columns)), uint64(m.tiles))
}

// addColumns checks some columns and gives them to the mover. Those with neither slots nor extents take the drawn ones.
func (s *stream) addColumns(columns []device.Column, drawn slotList, scatter bool) error {
	m := &s.mover
	for _, c := range columns {
		list := drawn
		switch {
		case c.Extents != nil && (c.Slots != nil || c.Picks != nil || c.Stride != c.Width):
			return fault.Internal.Errorf("%s was given extents with a stride, slots or picks", s.card.name)
		case c.Extents != nil:
			list = m.listExtents(c.Extents)
		case c.Slots != nil:
			list = m.list(c.Slots)
		}
		if list.lowest < -1 {
			return fault.Internal.Errorf("%s was given slot %d", s.card.name, list.lowest)
		}
		if list.length == 0 || c.Width == 0 {
			continue
		}
		source := pickSource(&c.Ring, &c.Batch, scatter)
		first, onHost := len(m.columns), source.GPU == nil
		if onHost {
			*source = s.card.span(m.carry(source.Host), source.Size)
		}
		if err := s.checkColumn(c, list); err != nil {
			return err
		}
		m.add(c, list)
		for i := first; onHost && i < len(m.columns); i++ {
			m.relative = append(m.relative, i)
		}
	}
	return nil
}

// sendColumns queues the mover's upload, and returns the address of its columns.
func (s *stream) sendColumns(scatter bool) (table uint64, err error) {
	m := &s.mover
	columnBytes := elem.Bytes(m.columns) // a view, so the fix-ups below are in the upload
	m.parts = append(m.parts, columnBytes, elem.Bytes(m.slots))
	if err := s.scratch.grow(&s.descriptors, totalSize(m.parts)); err != nil {
		return 0, err
	}
	for i := range m.columns {
		m.columns[i].slots += uint64(len(columnBytes))
		m.columns[i].picks += uint64(len(columnBytes))
	}
	for _, i := range m.relative {
		*pickSource(&m.columns[i].ring, &m.columns[i].batch, scatter) += s.descriptors.address
	}
	return s.descriptors.address + uint64(m.carried), s.copyIn(s.descriptors.address, m.parts...)
}

// pickSource returns the side that is read: the batch for a scatter, and the ring for a gather.
func pickSource[T any](ring, batch *T, scatter bool) *T {
	if scatter {
		return batch
	}
	return ring
}

var padding [widestUnit]byte

// carry adds host memory to the upload, and returns its offset there.
func (m *mover) carry(data []byte) uint64 {
	offset := m.carried
	m.carried += roundUp(len(data), widestUnit)
	m.parts = append(m.parts, data, padding[:m.carried-offset-len(data)])
	return uint64(offset)
}

func (s *stream) checkColumn(c device.Column, list slotList) error {
	if list.highest >= 0 {
		if err := s.check(c.Ring, list.highest*c.Stride+c.Width); err != nil {
			return err
		}
	}
	if c.Picks == nil {
		return s.check(c.Batch, list.length*c.Width)
	}
	picks := s.mover.list(c.Picks)
	if picks.length != list.length || picks.lowest < 0 {
		return fault.Internal.Errorf("%s was given %d picks, from row %d up, for %d slots", s.card.name, picks.length, picks.lowest, list.length)
	}
	return s.check(c.Batch, (picks.highest+1)*c.Width)
}

// list adds slots to the upload, unless an earlier column had the same slice.
func (m *mover) list(slots []int32) slotList {
	if len(slots) == 0 {
		return slotList{}
	}
	key := listKey{&slots[0], len(slots), fromList}
	list, known := m.lists[key]
	if !known {
		list = slotList{start: len(m.slots), length: len(slots), lowest: int(slices.Min(slots)), highest: int(slices.Max(slots))}
		m.remember(key, list)
		m.slots = append(m.slots, slots...)
	}
	return list
}

// listExtents is list for extents. Each that is not empty is sent as an Extent of kernels/move.cuh.
// A negative count makes the lowest slot invalid.
func (m *mover) listExtents(extents []device.Extent) slotList {
	if len(extents) == 0 {
		return slotList{}
	}
	key := listKey{&extents[0].Slot, len(extents), fromExtents}
	list, known := m.lists[key]
	if known {
		return list
	}
	if len(m.slots)%2 != 0 { // an Extent is aligned to 8 bytes
		m.slots = append(m.slots, 0)
	}
	list = slotList{choice: fromExtents, start: len(m.slots), highest: -1}
	for _, e := range extents {
		if e.Count < 0 {
			return slotList{lowest: math.MinInt32}
		}
		if e.Count == 0 {
			continue
		}
		if list.lowest = min(list.lowest, int(e.Slot)); e.Slot >= 0 {
			list.highest = max(list.highest, int(e.Slot)+int(e.Count)-1)
		}
		m.slots = append(m.slots, int32(list.length), int32(list.length>>32), e.Slot, e.Count)
		list.length, list.extents = list.length+int(e.Count), list.extents+1
	}
	m.remember(key, list)
	return list
}

func (m *mover) remember(key listKey, list slotList) {
	if m.lists == nil {
		m.lists = map[listKey]slotList{}
	}
	m.lists[key] = list
}

func (m *mover) add(c device.Column, list slotList) {
	// Rows must all be aligned for the unit, so an odd width forces narrow accesses. A single row, such as a variable,
	// can be split instead: its body moves in the widest units, and only its tail in narrow ones.
	if body := c.Width &^ (widestUnit - 1); list.length == 1 && c.Picks == nil && 0 < body && body < c.Width {
		m.addBytes(c, list, 0, body)
		m.addBytes(c, list, body, c.Width)
	} else {
		m.addBytes(c, list, 0, c.Width)
	}
}

// addBytes adds bytes from to to of each of c's rows.
func (m *mover) addBytes(c device.Column, list slotList, from, to int) {
	ring, batch, width := c.Ring.Address+uint64(from), c.Batch.Address+uint64(from), uint64(to-from)
	offsets := ring | batch | width
	if list.highest > 0 {
		offsets |= uint64(c.Stride)
	}
	unit := unitOf(offsets)
	if c.Bools {
		unit = 1
	}
	units := list.length * int(width/unit)
	m.columns = append(m.columns, column{
		firstTile: uint64(m.tiles), ring: ring, stride: uint64(c.Stride), batch: batch,
		slots: uint64(4 * list.start), unitsPerRow: width / unit, units: uint64(units), unitSize: uint8(unit), choice: list.choice,
		extents: uint32(list.extents), picks: uint64(4 * m.list(c.Picks).start), hasPicks: c.Picks != nil, bools: c.Bools,
	})
	m.tiles += divideUp(units, tileUnits)
}

// unitOf returns the widest unit that divides some addresses and lengths. It takes their bitwise or, and finds its lowest set bit.
func unitOf(offsets uint64) uint64 {
	offsets |= widestUnit
	return offsets & -offsets
}

func (m *mover) reset() {
	clear(m.parts)
	clear(m.lists)
	*m = mover{parts: m.parts[:0], columns: m.columns[:0], relative: m.relative[:0], slots: m.slots[:0], lists: m.lists}
}
