package state

import (
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
)

// Backlog is the stored state of a set that a reader has yet to copy: at first every slot in use, and then those
// that have changed since they were copied. It has a bit for each such slot of each column, and keeps no values,
// so it cannot overflow. Once it is empty, the parts that it gave add up to the set as it is.
//
// The reader holds the set's shared lock for each call, unless the call says otherwise.
type Backlog struct {
	set     *Set
	values  bool
	domains []*domainBacklog
	columns map[string]*columnBacklog
	bytes   int
	growth  int // since TakeGrowth
	at      int // the domain that the present pass has reached
}

type domainBacklog struct {
	*Domain
	unread  window // the slots that have never been copied. Changes to them need no bits
	columns []*columnBacklog
	next    int // the slot that the present pass has reached
}

type columnBacklog struct {
	storedColumn
	domain *domainBacklog
	stale  slotSet
	taken  []int32 // for the part that is being made
}

// slotBytes is what one slot of the column adds to a part: its number and its value.
func (c *columnBacklog) slotBytes() int { return 4 + c.width }

// backlogPartBytes bounds a part. It is small enough to stay in a core's cache, and to hold up a request only briefly.
const backlogPartBytes = 256 << 10

// window is count slots from first on, wrapping round.
type window struct{ first, count int }

func (w window) has(slot, slots int) bool {
	if slot < w.first {
		slot += slots
	}
	return slot-w.first < w.count
}

func (d *Domain) inUse() window {
	first, count := d.used()
	return window{first, count}
}

// NewBacklog starts to note the set's changes. Without values, the parts only name slots and columns.
// It needs the exclusive lock, as does Close.
func (s *Set) NewBacklog(values bool) *Backlog {
	b := &Backlog{set: s, values: values, columns: map[string]*columnBacklog{}}
	for _, domain := range s.domains {
		if len(domain.stored) == 0 {
			continue
		}
		d := &domainBacklog{Domain: domain, unread: domain.inUse()}
		for _, stored := range domain.stored {
			c := &columnBacklog{storedColumn: stored, domain: d}
			d.columns, b.columns[c.name] = append(d.columns, c), c
			b.bytes += d.unread.count * c.slotBytes()
		}
		b.domains = append(b.domains, d)
	}
	s.backlogs = append(s.backlogs, b)
	return b
}

// Close stops noting changes.
func (b *Backlog) Close() {
	b.set.backlogs = slices.DeleteFunc(b.set.backlogs, func(other *Backlog) bool { return other == b })
}

// Bytes returns about how much is left to copy.
func (b *Backlog) Bytes() int { return b.bytes }

// TakeGrowth returns the bytes that transactions have added since the last call. It needs the exclusive lock.
func (b *Backlog) TakeGrowth() (bytes int) {
	bytes, b.growth = b.growth, 0
	return bytes
}

// touch puts some slots of a stored column in every backlog. If the transaction is undone, they are only copied again.
func (s *Set) touch(column string, slots []int32) {
	for _, b := range s.backlogs {
		c, added := b.columns[column], 0
		for _, slot := range slots {
			if slot >= 0 && !c.domain.unread.has(int(slot), c.domain.slots) && c.stale.add(int(slot)) {
				added += c.slotBytes()
			}
		}
		b.bytes, b.growth = b.bytes+added, b.growth+added
	}
}

// touchDirty is touch for the members in host memory that the transaction has changed.
func (s *Set) touchDirty() {
	for _, m := range s.dirty {
		if stored, ok := m.(interface{ touched() (string, []int32) }); ok {
			if name, slots := stored.touched(); name != "" {
				s.touch(name, slots)
			}
		}
	}
}

func (a *Array[T]) touched() (string, []int32)  { return a.name, a.slots }
func (s *Sparse[T]) touched() (string, []int32) { return s.column.name, s.changed }

// Counters returns the set's counters.
func (b *Backlog) Counters() []uint64 { return b.set.saveCounters() }

// Next takes a part of bounded size out of the backlog, and returns it with the bytes that it stood for. The part is
// complete after the work's next Wait. No bytes mean that a pass over the set has ended, and the next call begins another.
// Slots that are not in use are left out: they will be written before they are.
func (b *Backlog) Next(work *device.Work) (part effect.Change, bytes int, err error) {
	for ; b.at < len(b.domains); b.at++ {
		d := b.domains[b.at]
		if d.unread.count > 0 {
			bytes, err = b.takeUnread(work, d, &part)
		} else {
			bytes, err = b.takeStale(work, d, &part)
		}
		if bytes > 0 || err != nil {
			part.Counters, b.bytes = b.set.saveCounters(), b.bytes-bytes
			return part, bytes, err
		}
		d.next = 0
	}
	b.at = 0
	return part, 0, nil
}

func (b *Backlog) takeUnread(work *device.Work, d *domainBacklog, part *effect.Change) (bytes int, err error) {
	slotBytes := 0
	for _, c := range d.columns {
		slotBytes += c.slotBytes()
	}
	n := min(d.unread.count, max(1, backlogPartBytes/slotBytes))
	slots, err := device.Scratch[int32](work, n)
	if err != nil {
		return 0, err
	}
	d.Range(d.unread.first, slots)
	if d.unread = (window{(d.unread.first + n) % d.slots, d.unread.count - n}); d.unread.count == 0 {
		d.next = d.slots // what has changed meanwhile is for the next pass
	}
	if used := d.inUse(); used.count < d.slots {
		slots = slices.DeleteFunc(slots, func(slot int32) bool { return !used.has(int(slot), d.slots) })
	}
	for _, c := range d.columns {
		if err := b.add(work, part, c, slots); err != nil {
			return 0, err
		}
	}
	return n * slotBytes, nil
}

// takeStale goes by slot, so that columns that changed together share a write.
func (b *Backlog) takeStale(work *device.Work, d *domainBacklog, part *effect.Change) (bytes int, err error) {
	var columns []*columnBacklog
	for _, c := range d.columns {
		if c.taken = c.taken[:0]; c.stale.count > 0 {
			columns = append(columns, c)
		}
	}
	for used := d.inUse(); bytes < backlogPartBytes && d.next < d.slots; {
		slot := d.slots
		for _, c := range columns {
			slot = c.stale.first(d.next, slot)
		}
		d.next = slot + 1
		for _, c := range columns {
			if !c.stale.remove(slot) {
				continue
			}
			if bytes += c.slotBytes(); used.has(slot, d.slots) {
				c.taken = append(c.taken, int32(slot))
			}
		}
	}
	for _, c := range columns {
		slots, err := device.Scratch[int32](work, len(c.taken))
		if err != nil {
			return 0, err
		}
		if err := b.add(work, part, c, append(slots[:0], c.taken...)); err != nil {
			return 0, err
		}
	}
	return bytes, nil
}

func (b *Backlog) add(work *device.Work, part *effect.Change, c *columnBacklog, slots []int32) (err error) {
	switch {
	case len(slots) == 0:
	case b.values:
		part.Writes, err = c.appendTo(part.Writes, work, slots)
	default:
		part.Writes = appendColumn(part.Writes, slots, effect.Column{Name: c.name})
	}
	return err
}
