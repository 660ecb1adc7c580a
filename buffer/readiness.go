package buffer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/late"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/schema"
)

// readiness is the part that works out, from what the other parts keep, which rows can be drawn and how each unit stands
// with each consumer. So it comes after them.
type readiness struct {
	*Table
	starts  rows.Set     // the rows that start a complete window, or all of them
	whole   *rows.Subset // those that also have all their late fields; nil without any
	byRow   []*consumer.Consumer
	byGroup []*consumer.Consumer
	floor   int64 // the groups', as of the last commit
}

// addRolloutParts declares the table's late fields, groups and consumers, if it has any.
func (t *Table) addRolloutParts() {
	s, definition, r := t.state, t.definition, &readiness{Table: t, starts: t.drawable}
	if len(t.columns.Late) > 0 {
		t.late, r.whole = late.New(s, t.slots, t.index, t.columns), rows.NewSubset(s, t.index, t.slots)
		t.parts, t.drawable = append(t.parts, t.late), r.whole
	}
	if definition.Groups != nil {
		t.groups = group.New(s, t.slots, t.index, definition, t.home.Now)
		t.parts, t.values[column.Group], t.values[column.Version] = append(t.parts, t.groups), t.groups, t.groups.Versions()
	}
	for _, name := range definition.ConsumerNames() {
		r.addConsumer(name, definition.Consumers[name])
	}
	if t.late == nil && t.groups == nil && t.consumers == nil {
		return
	}
	t.readiness, t.parts, t.committed, t.waiting.supply = r, append(t.parts, r), r.afterCommit, t.supply
	if definition.Sequence != nil {
		t.links.WatchWindows(r.review)
	}
}

func (r *readiness) addConsumer(name string, definition schema.Consumer) {
	needs, list := r.lateSet(definition.Needs), &r.byRow
	config := consumer.Config{Name: name, Definition: definition, State: r.state, Now: r.home.Now, Units: r.slots}
	config.Standing = func(row rows.Slot) consumer.Standing { return r.standingOfRow(row, needs, definition.Stride) }
	if definition.By == schema.ByGroup {
		list, config.Units = &r.byGroup, r.groups.Domain
		config.Standing = func(g group.Slot) consumer.Standing { return r.standingOfGroup(g, needs) }
	}
	c := consumer.New(config)
	if *list, r.consumers = append(*list, c), append(r.consumers, c); *definition.Hold {
		r.holding = append(r.holding, c)
	}
}

// afterCommit sets the alarm. After an expire it also wakes the waiting opens, which may now be stale.
func (r *readiness) afterCommit() {
	if r.setAlarm(); r.groups != nil && r.groups.Floor() != r.floor {
		r.floor = r.groups.Floor()
		r.waiting.wakeAll()
	}
}

// lateSet returns the set of some late fields.
func (t *Table) lateSet(names []string) (set late.Set) {
	for _, name := range names {
		set |= t.late.Of(t.columns.ByName[name])
	}
	return set
}

// lacks returns those of some late fields that a row lacks.
func (t *Table) lacks(row rows.Slot, needs late.Set) late.Set {
	if needs == 0 {
		return 0
	}
	return needs &^ t.late.Has(row)
}

func (t *Table) priorityAt(row rows.Slot) float32 {
	if t.priority == nil {
		return 0
	}
	return t.priority.BySlot()[row]
}

func (r *readiness) standingOfRow(row rows.Slot, needs late.Set, stride *int) consumer.Standing {
	if !r.starts.Has(row) {
		return consumer.Standing{}
	}
	if stride != nil {
		if _, step := r.links.Place(row); step%int64(*stride) != 0 {
			return consumer.Standing{}
		}
	}
	return consumer.Standing{Exists: true, Lacks: r.lacks(row, needs) != 0, ID: int64(r.index.ID(row)), Priority: r.priorityAt(row)}
}

func (r *readiness) standingOfGroup(g group.Slot, needs late.Set) consumer.Standing {
	if !r.groups.IsSealed(g) {
		return consumer.Standing{}
	}
	standing := consumer.Standing{Exists: true, ID: r.groups.ID(g)}
	for row := range r.groups.Rows(g) {
		standing.Lacks, standing.Priority = standing.Lacks || r.lacks(row, needs) != 0, max(standing.Priority, r.priorityAt(row))
	}
	return standing
}

func (r *readiness) isWhole(row rows.Slot) bool {
	return r.starts.Has(row) && r.lacks(row, r.late.All()) == 0
}

// review follows any change to a row's late fields, its priority or its window.
func (r *readiness) review(row rows.Slot) {
	if r.whole != nil {
		r.whole.Put(r.isWhole(row), row)
	}
	for _, c := range r.byRow {
		c.Review(row)
	}
	if r.groups != nil && r.index.Has(row) {
		r.groups.Changed(r.groups.Of(row))
	}
}

// updated says that some rows, of which any may be None, now have a batch's values.
func (r *readiness) updated(in column.Batch, slots []rows.Slot) {
	var given late.Set
	if r.late != nil {
		given = r.late.Given(in)
	}
	for _, row := range slots {
		if row != rows.None && given != 0 {
			r.late.Put(row, given)
		}
		if row != rows.None && (given != 0 || in.Has(column.Priority)) {
			r.review(row)
		}
	}
}

// reviewGroup follows any change to a sealed group or to its rows.
func (r *readiness) reviewGroup(g group.Slot) {
	for _, c := range r.byGroup {
		c.Review(g)
	}
	r.groups.SetLive(g, r.holderOfGroup(g) != nil)
}

// holderOfGroup returns a consumer that holds and has yet to finish a group or one of its rows, or nil.
func (t *Table) holderOfGroup(g group.Slot) *consumer.Consumer {
	for _, c := range t.holding {
		for row := range t.groups.Rows(g) {
			if !c.IsDone(t.unitOf(c, row)) {
				return c
			}
		}
	}
	return nil
}

func isByGroup(c *consumer.Consumer) bool { return c.Definition.By == schema.ByGroup }

// unitOf returns the unit in which a consumer gets a row. A window's first row stands for it.
func (t *Table) unitOf(c *consumer.Consumer, row rows.Slot) rows.Slot {
	if isByGroup(c) {
		return t.groups.Of(row)
	}
	return row
}

// Added implements rows.Part.
func (r *readiness) Added(_ column.Batch, _ int, slots []rows.Slot) {
	for _, c := range r.byRow {
		c.Added(slots)
	}
	for _, row := range slots {
		r.review(row)
	}
}

// Removed implements rows.Part.
func (r *readiness) Removed(slots []rows.Slot, _ rows.Reason) {
	if r.whole != nil {
		r.whole.Put(false, slots...)
	}
	for _, c := range r.byRow {
		for _, row := range slots {
			c.Removed(row)
		}
	}
}

// Rebuild implements rows.Keeper.
func (r *readiness) Rebuild() error {
	for row := rows.Slot(0); r.whole != nil && int(row) < r.slots.Len(); row++ {
		r.whole.Put(r.isWhole(row), row)
	}
	for _, c := range r.consumers {
		if err := c.Rebuild(); err != nil {
			return err
		}
	}
	if r.groups != nil {
		for _, g := range slices.DeleteFunc(r.groups.TakeChanged(), func(g group.Slot) bool { return !r.groups.IsSealed(g) }) {
			r.reviewGroup(g)
		}
	}
	return nil
}

// Check implements rows.Keeper.
func (r *readiness) Check() (err error) {
	for row := rows.Slot(0); r.whole != nil && int(row) < r.slots.Len(); row++ {
		if r.whole.Has(row) != r.isWhole(row) {
			return fmt.Errorf("whether slot %d can be drawn is %v, want %v", row, r.whole.Has(row), r.isWhole(row))
		}
	}
	for g := group.Slot(0); r.groups != nil && int(g) < r.groups.Domain.Len(); g++ {
		if r.groups.Has(g) && r.groups.IsLive(g) != (!r.groups.IsSealed(g) || r.holderOfGroup(g) != nil) {
			return fmt.Errorf("whether group %d is live is %v, want the opposite", r.groups.ID(g), r.groups.IsLive(g))
		}
	}
	if r.whole != nil {
		err = r.whole.Check()
	}
	for _, c := range r.consumers {
		err = errors.Join(err, c.Check())
	}
	return err
}
