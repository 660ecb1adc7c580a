package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/retry"
	"github.com/replayring/replayring/internal/schema"
)

// Journal keeps the effects of committed runs.
type Journal interface {
	// Record is called with the run's locks held, from many goroutines, and must not keep the set's memory.
	// An error refuses the run, which is undone, and must leave the journal as it was.
	Record(*effect.Set) (position int64, err error)
	// AwaitDurable is called after unlocking and before the reply, and may wait for a sync. An error stops the engine.
	AwaitDurable(position int64) error
	// Sync makes all that is recorded durable. An error stops the engine.
	Sync() error
	// Stage begins a transaction that is too large for one set. It may wait for a snapshot.
	Stage() (Stage, error)
}

// Stage collects the changes of such a transaction. They have no effect unless it is published.
type Stage interface {
	// Add must not keep the changes' memory. After an error only Discard is left.
	Add([]effect.Change) error
	// Publish is the journal's Record for a set with no changes of its own. It gets all those that were added.
	Publish(*effect.Set) (position int64, err error)
	// Discard gives the changes up, unless they have been published.
	Discard()
}

const notRecorded = -1

func (e *Engine) record(set *effect.Set) (position int64, err error) {
	if e.journal == nil {
		return notRecorded, nil
	}
	return e.journal.Record(set)
}

func (e *Engine) awaitDurable(position int64) error {
	if position == notRecorded {
		return nil
	}
	return e.stopOn(e.journal.AwaitDurable(position))
}

// Sync returns when all that is committed is durable. Without a journal it does nothing.
func (e *Engine) Sync() error {
	if e.journal == nil {
		return nil
	}
	return e.stopOn(e.journal.Sync())
}

// storedLimits apply to stored definitions, which were within whatever limits held when they were made.
var storedLimits = Limits{Rank: math.MaxInt32, Fields: math.MaxInt32, Nodes: math.MaxInt32}

// Replay applies a set from Dump or from a journal, before Resume and before any other use of the engine.
// It keeps none of the set's memory.
func (e *Engine) Replay(set *effect.Set) error {
	e.catalog.replaying = true
	for _, definition := range set.Definitions {
		if err := e.replayDefinition(definition); err != nil {
			return err
		}
	}
	for _, change := range set.Changes {
		// A run may be recorded just after the removal of a table that it still held.
		if en := e.catalog.byEpoch[change.Epoch]; en != nil {
			if err := e.replayChange(en.resource, change); err != nil {
				return err
			}
		}
	}
	for i, mark := range set.Marks {
		if !retry.IsMark(mark.Key) {
			e.marks.apply(set.Marks[i : i+1])
		} else if err := e.writers.Replay(mark, notRecorded); err != nil {
			return err
		}
	}
	return nil
}

func (e *Engine) replayChange(resource buffer.Resource, change effect.Change) error {
	work := e.unlimitedWork()
	defer work.Reset()
	err := resource.Replay(work, change)
	return errors.Join(e.stopOn(work.Err()), err)
}

func (e *Engine) replayDefinition(stored effect.Definition) error {
	kind := Kind(stored.Kind)
	old := e.catalog.byName[kind][stored.Name]
	if old != nil && (len(stored.JSON) == 0 || old.epoch != stored.Epoch || kind == Graph) {
		e.catalog.drop(old)
		old = nil
	}
	if len(stored.JSON) == 0 {
		return nil
	}
	d, err := e.parse(&entry{kind: kind, name: stored.Name}, stored.JSON, storedLimits)
	if err != nil {
		return err
	}
	if d.epoch = stored.Epoch; kind == Graph {
		d.epoch = cmp.Or(d.epoch, firstGraphEpoch)
	}
	if err := e.checkStored(d, old); err != nil {
		return err
	}
	if old != nil {
		old.table, old.definition = d.table, d.definition
		return nil
	}
	if kind != Graph {
		if err := e.restore(d); err != nil {
			return err
		}
	}
	e.catalog.add(d.entry)
	return nil
}

// checkStored checks that a stored thing has an epoch of its own, and that only tuning has changed it.
func (e *Engine) checkStored(d *draft, old *entry) error {
	if schema.CheckName("epoch", d.epoch) != nil || e.catalog.byEpoch[d.epoch] != old {
		return fault.Malformed.Errorf("%s cannot have the epoch %.40q", d.label(), d.epoch)
	}
	if old == nil {
		return nil
	}
	if difference := old.differenceFrom(d); difference != "" {
		return fault.Malformed.Errorf("%s is stored again with another definition: its %s", d.label(), difference)
	}
	return nil
}

// differenceFrom compares definitions, leaving out what may change over a thing's life.
func (en *entry) differenceFrom(d *draft) string {
	switch w, isWeights := en.resource.(*buffer.Weights); {
	case isWeights && d.weights != nil:
		return w.Definition().Difference(d.weights.Tensors)
	case isWeights:
		return "value is weights, not one tensor"
	case d.weights != nil:
		return "value is one tensor, not weights"
	}
	return schema.Difference(en.definition, d.definition, "min_size", "rate_limit", "device")
}

// restore reserves a stored table or variable. Stored data must open on any build,
// so where its own device is lacking it goes to the server's, with a warning.
func (e *Engine) restore(d *draft) error {
	placed := false
	if e.config.Placement != nil {
		if name, ok := e.config.Placement(d.kind, d.name); ok {
			d.device, placed = name, true
		}
	}
	place, err := e.device(d.device)
	if err != nil && !placed && d.device != "" {
		e.config.Logger.Warn("restoring on the server's device instead", string(d.kind), d.name, "device", d.device, "error", err)
		place, err = e.device("")
	}
	if err != nil {
		return fmt.Errorf("%s: %w", d.label(), err)
	}
	return e.reserve(d, place)
}

// Resume ends the replay, and hands every later change to the journal. Nothing else may be using the engine.
// StartClocks must follow.
func (e *Engine) Resume(journal Journal) error {
	for _, en := range e.catalog.all() {
		if err := en.resume(); err != nil {
			return err
		}
	}
	if e.writers.Resume(); e.catalog.streamTables.Load() > 0 {
		e.rewinds.state.Store(streamsGoOn)
	}
	e.journal = journal
	return nil
}

func (en *entry) resume() error {
	switch resource := en.resource.(type) {
	case *buffer.Table:
		return resource.Resume(en.table)
	case interface{ Resume() error }:
		return resource.Resume()
	}
	return nil
}

// Dump emits the whole state as sets of bounded size while traffic goes on. It holds no lock during emit.
//
// It first calls cut, at a moment when no run is being recorded. The emitted sets alone are not consistent;
// followed by all that is recorded from the cut until Dump has returned, they are.
func (e *Engine) Dump(ctx context.Context, cut func() error, emit func(*effect.Set) error) error {
	entries, definitions, err := e.cut(cut)
	if err != nil {
		return err
	}
	if err := emitDefinitions(definitions, emit); err != nil {
		return err
	}
	for _, en := range entries {
		if err := e.dumpEntry(ctx, en, emit); err != nil {
			return err
		}
	}
	marks, values := e.writers.Dump(), e.Marks("")
	for _, key := range slices.Sorted(maps.Keys(values)) {
		marks = append(marks, effect.Mark{Key: key, Value: values[key]})
	}
	for some := range slices.Chunk(marks, 4096) {
		if err := emit(&effect.Set{Marks: some}); err != nil {
			return err
		}
	}
	return e.available()
}

func (e *Engine) cut(cut func() error) (entries []*entry, definitions []effect.Definition, err error) {
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	if err := e.available(); err != nil {
		return nil, nil, err
	}
	entries = e.catalog.all()
	for _, en := range entries {
		definitions = append(definitions, en.effect())
	}
	e.recording.Lock()
	defer e.recording.Unlock()
	return entries, definitions, cut()
}

func (e *Engine) dumpEntry(ctx context.Context, en *entry, emit func(*effect.Set) error) error {
	if en.resource == nil {
		return nil
	}
	var refused error
	err := en.resource.Dump(e.unlimitedWork(), func(change effect.Change) error {
		if refused = ctx.Err(); refused == nil {
			refused = emit(&effect.Set{Changes: []effect.Change{change}})
		}
		return refused
	})
	if refused == nil && errors.Is(err, fault.NotFound) { // the journal has its removal
		return e.available()
	}
	return err
}
