package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/episode"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Conversion fills an empty table from an original that is in use, and whose definition may differ.
//
// It reads rows in the order of their ids, through the original's index and storage, and adds them as an append does.
// So the new table's links and sums are never out of date, and nothing is left to work out while the original is frozen.
//
// A [Copier] of the original says what to do: pass each of its parts to Note, and then call Step until no work is left.
type Conversion struct {
	from, to *Table
	inPlace  bool // whether the new table will take the original's place
	stepRows int

	// The new table has the original's rows with the ids from floor to next, and may have some that have gone since.
	floor, next rows.ID
	changed     []changedRows
	// owed is how many more rows to add: one for each row that a part has named, though perhaps not that one.
	// So the rows that are left to add never outnumber the Copier's backlog.
	owed   int
	frozen bool

	shrink *shrinking // nil unless the new table is a pool, and smaller than the original
}

// changedRows are slots of the original that have new rows, or new values.
type changedRows struct {
	slots  []rows.Slot
	fields []int // the new table's columns of the fields among those values
}

// These bound a step, and so the time for which it holds the original's lock. Tests lower the second.
var stepBytes, mostStepRows = 1 << 20, 4096

// NewConversion begins to fill a table that nothing else uses. Each field that the original lacks must have a default.
func NewConversion(from, to *Table) *Conversion {
	rowBytes := 0
	for _, field := range to.columns.Fields {
		size, _ := field.Size()
		rowBytes += size
	}
	c := &Conversion{from: from, to: to, inPlace: from.Epoch() == to.Epoch(), stepRows: min(max(stepBytes/rowBytes, 1), mostStepRows)}
	if to.pool != nil && to.definition.Capacity < from.definition.Capacity {
		c.shrink = newShrinking(c)
	}
	return c
}

// Note leaves for later steps the rows that a change of the original names. It keeps none of the change's memory.
// Rows that have gone need no change to name them, because each step looks for those.
func (c *Conversion) Note(change effect.Change) {
	for _, write := range change.Writes {
		var fields []int
		isOfRows := false
		for _, values := range write.Columns {
			was, known := c.from.columns.ByName[values.Name]
			isField := known && c.from.columns.IsField(was)
			isOfRows = isOfRows || isField || known && was == column.Priority || values.Name == episode.FlagsColumn
			if field, kept := c.to.columns.ByName[values.Name]; isField && kept {
				fields = append(fields, field)
			}
		}
		if isOfRows {
			for slots := range slices.Chunk(slices.Clone(write.Slots), c.stepRows) {
				c.changed = append(c.changed, changedRows{slots, fields})
			}
		}
	}
}

// Frozen says that the original no longer changes, and that Note has had its last change.
// Steps then go on until the new table is complete.
func (c *Conversion) Frozen() { c.frozen = true }

// Step does a bounded amount of the work, and reports whether any is left. The transaction must hold the new table's write lock,
// and must then be committed. After an error the new table is of no use.
// fault.Conflict means that its definition would lose rows or values that nobody has asked to lose.
func (c *Conversion) Step(tx *Tx) (more bool, err error) {
	c.from.lock.RLock()
	defer c.from.lock.RUnlock()
	if err := c.from.checkOpen(); err != nil {
		return false, err
	}
	defer c.to.state.Refresh()
	if c.shrink != nil {
		more, err = c.shrink.step(&tx.Tx)
		return more, c.from.wrap(err)
	}
	if err := c.raiseFloor(); err != nil {
		return false, c.from.wrap(err)
	}
	switch {
	case c.dropGone():
	case len(c.changed) > 0:
		err = c.copyChanged(&tx.Tx, c.changed[0])
		c.changed = c.changed[1:]
	case (c.owed > 0 || c.frozen) && c.from.index.Before(c.next) < c.from.index.Len():
		err = c.copyNext(&tx.Tx)
	default:
		if c.owed = 0; c.frozen {
			c.finish()
		}
		return false, nil
	}
	return true, c.from.wrap(err)
}

// raiseFloor leaves out the rows that the original has evicted, and those beyond the new capacity.
func (c *Conversion) raiseFloor() error {
	index, capacity := c.from.index, c.to.definition.Capacity
	oldest, next := index.Bounds()
	floor := oldest
	if index.Len() > capacity {
		floor = index.At(index.Len() - capacity)
	}
	if c.to.ring != nil && floor < next-rows.ID(capacity) {
		if c.from.ring == nil {
			return fault.Invalid.Errorf(`with "evict": %q a table holds only its newest ids, as many as its capacity, and the rows to keep `+
				"are spread over %d; give it that capacity, or export the rows and import them under new ids", schema.Oldest, next-floor)
		}
		floor = next - rows.ID(capacity)
	}
	if floor > oldest && c.inPlace && c.from.consumes && c.to.consumes {
		return fault.Conflict.Errorf("the queue's rows take the room of %d, so a capacity of %d would lose some that were never delivered", next-oldest, capacity)
	}
	c.floor = max(c.floor, floor)
	c.next = max(c.next, c.floor)
	return nil
}

// dropGone takes out of the new table some rows that are below the floor, or that the original no longer has.
// It reports whether any may be left.
func (c *Conversion) dropGone() (more bool) {
	t, why := c.to, rows.Evicted
	if t.ring == nil {
		why = rows.Removed
	}
	below := t.index.Before(c.floor)
	t.drop(rows.Range(t.index, 0, make([]rows.Slot, min(below, mostStepRows))), why)
	if t.state.Refresh(); below > mostStepRows {
		return true
	}
	gone := c.findGone(nil, 0, t.index.Len())
	t.drop(gone, rows.Removed)
	if t.state.Refresh(); t.pool != nil && t.index.Len() == 0 { // at first, and after a clear
		t.pool.Continue(c.from.index)
	}
	return len(gone) >= mostStepRows
}

// findGone adds the slots of the rows that the original no longer has, among those with some ranks, until there are enough for a step.
// The new table has every other row between its oldest and its newest, so a range with equal counts has lost none.
func (c *Conversion) findGone(gone []rows.Slot, first, end int) []rows.Slot {
	const few = 64
	from, to := c.from.index, c.to.index
	if first == end || len(gone) >= mostStepRows || from.Before(to.At(end-1)+1)-from.Before(to.At(first)) == end-first {
		return gone
	}
	if middle := (first + end) / 2; end-first > few {
		return c.findGone(c.findGone(gone, first, middle), middle, end)
	}
	var slots, there [few]rows.Slot
	var ids [few]rows.ID
	n := end - first
	to.IDs(rows.Range(to, first, slots[:n]), ids[:n])
	from.Slots(ids[:n], there[:n])
	for i, slot := range slots[:n] {
		if there[i] == rows.None {
			gone = append(gone, slot)
		}
	}
	return gone
}

// finish carries over all that belongs to no row.
func (c *Conversion) finish() {
	from, to := c.from, c.to
	_, next := from.index.Bounds()
	to.skipTo(next)
	to.sampled.Store(from.sampled.Load())
	to.rate.CopyBalance(from.rate)
	to.storage.KeepEvictedEarly(from.storage)
	if to.priority != nil && from.priority != nil {
		to.priority.Raise(from.priority.Largest())
	}
	if from.HasEpisodes() && to.HasEpisodes() {
		to.links.CopyNumbers(from.links)
	}
	if a, b := from.definition.Episodes, to.definition.Episodes; to.follower != nil && a != nil && a.EndAlike(b) && *a.Reward == *b.Reward {
		to.follower.TakeOver(from.follower)
	} else {
		to.followReplay()
	}
	if c.inPlace {
		to.timelines.takeOver(&from.timelines)
		to.altered.Set(from.altered.Get() + 1)
	} else {
		to.timelines.mustFork.Set(false) // its ids are all on its first timeline, as in any new table
	}
}

// takeOver makes a history go on from that of the resource whose place it takes.
func (h *timelines) takeOver(original *timelines) {
	for slot, f := range original.forks.Values() {
		if f.number > 0 {
			h.forks.Set(int32(slot), f)
		}
	}
	h.restored = original.restored
	h.latest.Set(original.latest.Get())
	h.mustFork.Set(original.mustFork.Get())
}
