package buffer

import (
	"cmp"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/episode"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Conversion fills an empty table from an original that is in use, and whose definition may differ.
//
// It reads rows in the order of their ids, through the original's index and storage, and adds them as an append does.
// So the new table's links and sums are never out of date, and only its groups are left to work out while the original is frozen.
//
// A [Copier] of the original says what to do: pass each of its parts to Note, and then call Step until no work is left.
type Conversion struct {
	from, to *Table
	inPlace  bool // whether the new table will take the original's place
	stepRows int

	// The new table has the original's rows with the ids from floor to next, and may have some that have gone since.
	floor, next   rows.ID
	capacityFloor rows.ID // what floor would be if every axis had room
	changed       []changedRows
	changedSteps  []changedSteps
	// owed is how many more rows to add: one for each row that a part has named, though perhaps not that one.
	// So the rows that are left to add never outnumber the Copier's backlog.
	owed   int
	frozen bool

	axes        []axisPair
	lateSources []lateSource
	consumers   []consumerPair
	holders     []*consumer.Consumer // see findHolders

	attachGroups func()
	hasAllRows   bool // so that only groupsLeft, of the original, and finish are left
	groupsLeft   []group.Slot

	shrink *shrinking // nil unless the new table is a pool, and smaller than the original
}

// changedRows are slots of the original that have new rows, or new values.
type changedRows struct {
	slots  []rows.Slot
	fields []int // the new table's columns of the fields among those values
}

// These bound a step, and so the time for which it holds the original's lock. Tests lower the second.
var stepBytes, mostStepRows = 1 << 20, 4096

// NewConversion begins to fill a table that nothing else uses. Each field that the original lacks must be late or have a default.
func NewConversion(from, to *Table) *Conversion {
	c := &Conversion{from: from, to: to, inPlace: from.Epoch() == to.Epoch(), attachGroups: to.detachGroups()}
	c.axes, c.lateSources, c.consumers = c.pairAxes(), c.findLateSources(), c.pairConsumers()
	c.holders = c.findHolders()
	rowBytes := 1
	for _, i := range c.fieldsByRow() {
		size, _ := to.columns.All[i].Size()
		rowBytes += size * max(1, c.defaultLength(i))
	}
	c.stepRows = min(max(stepBytes/rowBytes, 1), mostStepRows)
	if to.pool != nil && to.definition.Capacity < from.definition.Capacity {
		c.shrink = newShrinking(c)
	}
	return c
}

// Note leaves for later steps the rows and the ragged steps that a change of the original names. It keeps none of the change's memory.
// Rows that have gone need no change to name them, because each step looks for those.
func (c *Conversion) Note(change effect.Change) {
	for _, write := range change.Writes {
		c.noteRows(write) // one write may have columns of rows and of axes, if their slots happen to be equal
		for _, pair := range c.axes {
			c.noteSteps(pair, write)
		}
	}
}

func (c *Conversion) noteRows(write effect.Write) {
	var fields []int
	isOfRows := false
	for _, values := range write.Columns {
		was, known := c.from.columns.ByName[values.Name]
		isField := known && c.from.columns.IsField(was) && !c.from.columns.All[was].IsRagged()
		isOfRows = isOfRows || isField || known && was == column.Priority || values.Name == episode.FlagsColumn ||
			strings.HasPrefix(values.Name, storage.ExtentPrefix) || c.isProgress(values.Name)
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
	switch {
	case len(c.groupsLeft) > 0:
		return true, c.from.wrap(c.adoptGroups(tx))
	case c.hasAllRows:
		c.finish()
		return false, nil
	case c.shrink != nil:
		more, err = c.shrink.step(&tx.Tx)
	default:
		more, err = c.stepInOrder(&tx.Tx)
	}
	if err == nil && !more && c.frozen {
		more, err = true, c.endRows()
	}
	return more, c.from.wrap(err)
}

// stepInOrder is Step for the rows of any table but a smaller pool.
func (c *Conversion) stepInOrder(tx *state.Tx) (more bool, err error) {
	if err := cmp.Or(c.checkGrouped(), c.raiseFloor()); err != nil {
		return false, err
	}
	switch {
	case c.dropGone():
	case len(c.changed) > 0:
		err = c.copyChanged(tx, take(&c.changed, 1)[0])
	case len(c.changedSteps) > 0:
		steps := take(&c.changedSteps, 1)[0]
		err = steps.to.CopySteps(tx, steps.from, steps.runs, steps.sources)
	case (c.owed > 0 || c.frozen) && c.from.index.Before(c.next) < c.from.index.Len():
		err = c.copyNext(tx)
	default:
		c.owed = 0
		return false, nil
	}
	return true, err
}

// raiseFloor leaves out the rows that the original has evicted, and those beyond the new capacity or the new axes.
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
	axesFloor, err := c.fitAxes()
	switch isQueue := c.inPlace && c.from.consumes && c.to.consumes; {
	case err != nil:
		return err
	case isQueue && floor > oldest:
		return fault.Conflict.Errorf("the queue's rows take the room of %d, so a capacity of %d would lose some that were never delivered", next-oldest, capacity)
	case isQueue && axesFloor > oldest:
		return c.refuseLoss(c.from.ring.Slot(oldest), "which has yet to be delivered")
	}
	c.capacityFloor = max(c.capacityFloor, floor)
	c.floor = max(c.floor, floor, axesFloor)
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

// endRows follows the last row. It carries over what adopting the groups goes on from.
func (c *Conversion) endRows() error {
	_, next := c.from.index.Bounds()
	c.to.skipTo(next)
	c.to.state.Refresh()
	if err := c.checkLosses(); err != nil {
		return err
	}
	if dropped := c.from.dropped.Get(); dropped != (Dropped{}) {
		c.to.dropped.Set(dropped)
	}
	c.hasAllRows = true
	c.beginGroups()
	return nil
}

// finish carries over the rest of what belongs to no row.
func (c *Conversion) finish() {
	from, to := c.from, c.to
	for _, pair := range c.axes {
		if pair.from != nil {
			pair.to.TakeOver(pair.from)
		}
	}
	for _, pair := range c.consumers {
		pair.to.TakeOver(pair.from)
	}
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
