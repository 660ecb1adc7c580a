package store

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

// decoder reads a payload. After the first error it sets bad, and every later read gives a zero value.
type decoder struct {
	payload       []byte
	offset        int
	bad           bool
	items, ranged int // how many more items of lists, and slots of ranges, there may be
}

// decode returns the set in payload, which must be aligned to 8 bytes. The set shares its memory.
func decode(payload []byte) (*effect.Set, bool) { return decodeWithin(payload, math.MaxInt) }

// decodeWithin is decode for a set whose lists have at most so many items in all.
func decodeWithin(payload []byte, items int) (*effect.Set, bool) {
	d := &decoder{payload: payload, items: items, ranged: len(payload)}
	set := &effect.Set{
		Definitions: list(d, d.definition),
		Changes:     list(d, d.change),
		Marks:       list(d, d.mark),
	}
	return set, !d.bad && d.offset == len(payload)
}

func list[T any](d *decoder, item func() T) []T {
	var items []T
	n := d.number(min(len(d.payload), d.items))
	for d.items -= n; n > 0 && !d.bad; n-- {
		items = append(items, item())
	}
	return items
}

func (d *decoder) definition() effect.Definition {
	return effect.Definition{Kind: d.text(), Name: d.text(), Epoch: d.text(), JSON: d.blob()}
}

func (d *decoder) change() effect.Change {
	return effect.Change{Epoch: d.text(), Counters: list(d, d.counter), Writes: list(d, d.write)}
}

func (d *decoder) write() effect.Write {
	return effect.Write{Slots: d.slots(), Columns: list(d, d.column)}
}

func (d *decoder) column() effect.Column { return effect.Column{Name: d.text(), Data: d.blob()} }

func (d *decoder) mark() effect.Mark { return effect.Mark{Key: d.text(), Value: d.blob()} }

func (d *decoder) slots() (slots []int32) {
	ranges := d.length()
	if ranges == 0 {
		data := d.blob()
		d.bad = d.bad || len(data)%4 != 0
		return elem.View[int32](data[:len(data)&^3])
	}
	for ; ranges > 0 && !d.bad; ranges-- {
		first, step := int32(d.number(math.MaxUint32)), int32(1)
		most := min(len(d.payload)-d.offset, d.ranged)
		if first < 0 {
			step = 0
		} else {
			most = min(most, math.MaxInt32-int(first)+1)
		}
		count := d.number(most)
		d.ranged -= count
		slots = slices.Grow(slots, count)[:len(slots)+count]
		for run := slots[len(slots)-count:]; len(run) > 0; run, first = run[1:], first+step {
			run[0] = first
		}
	}
	return slots
}

func (d *decoder) counter() uint64 {
	if data := d.take(8); data != nil {
		return binary.LittleEndian.Uint64(data)
	}
	return 0
}

func (d *decoder) text() string { return string(d.take(d.length())) }

func (d *decoder) blob() []byte {
	length := d.length()
	d.take(padding(d.offset))
	return d.take(length)
}

func (d *decoder) length() int { return d.number(len(d.payload)) }

func (d *decoder) number(most int) int {
	value, size := binary.Uvarint(d.payload[d.offset:])
	if d.bad = d.bad || size <= 0 || value > uint64(most); d.bad {
		return 0
	}
	d.offset += size
	return int(value)
}

func (d *decoder) take(size int) []byte {
	if d.bad = d.bad || size > len(d.payload)-d.offset; d.bad || size == 0 {
		return nil
	}
	d.offset += size
	return d.payload[d.offset-size : d.offset : d.offset]
}
