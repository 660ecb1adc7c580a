package graph

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// draft is a checked definition for which no memory is reserved yet.
type draft struct {
	*entry
	variable *schema.Variable
	initial  []byte
	weights  *schema.Weights // in place of variable
}

// Define makes a thing from its definition in JSON, unless it exists. It fails with fault.Conflict if the
// existing one differs in anything but min_size, rate_limit, device or a variable's initial value.
func (e *Engine) Define(kind Kind, name string, definition []byte) (created bool, err error) {
	return e.DefineAs(nil, kind, name, definition)
}

// DefineAs is Define for the holder of a token. If the thing exists, the right to describe it is enough.
func (e *Engine) DefineAs(grant *access.Grant, kind Kind, name string, definition []byte) (created bool, err error) {
	err = e.change(func() (int64, error) {
		if err := e.available(); err != nil {
			return notRecorded, err
		}
		old, right := e.catalog.byName[kind][name], access.Describe
		if old == nil {
			right = access.Manage
		}
		if err := e.Permit(grant, right, kind, name); err != nil {
			return notRecorded, err
		}
		d, err := e.parseWithinLimits(&entry{kind: kind, name: name, author: grant}, definition)
		if err != nil {
			return notRecorded, err
		}
		if created = old == nil; created {
			return e.add(d)
		}
		return notRecorded, e.checkSame(old, d)
	})
	return created && err == nil, err
}

// checkSame checks that a definition is that of the thing which has its name. It may leave out the capacity of a ring of frames.
func (e *Engine) checkSame(old *entry, d *draft) error {
	if d.kind == Table {
		d.definition = schema.Encode(d.table.WithRingsOf(old.table))
	}
	switch difference := old.differenceFrom(d); {
	case difference == "":
		return nil
	case e.timesAltered(old) > 0:
		return fault.Conflict.Errorf("%s was altered, and now has another definition: its %s; give the new definition, or open the table by its name",
			old.label(), difference)
	default:
		return fault.Conflict.Errorf("%s exists with another definition: its %s", old.label(), difference)
	}
}

// checkRoom checks that a thing may be added to so many of its kind.
func (e *Engine) checkRoom(en *entry, others int) error {
	limit := map[Kind]int{Table: e.limits.Tables, Variable: e.limits.Variables, Graph: e.limits.Graphs}[en.kind]
	if others >= limit {
		return fault.OutOfSpace.Errorf("%s: the limit of %d %ss is reached", en.label(), limit, en.kind)
	}
	return nil
}

func (e *Engine) add(d *draft) (position int64, err error) {
	if err := e.checkRoom(d.entry, len(e.catalog.byName[d.kind])); err != nil {
		return notRecorded, err
	}
	changes, err := e.create(d)
	if err != nil {
		return notRecorded, err
	}
	if position, err = e.record(&effect.Set{Definitions: []effect.Definition{d.effect()}, Changes: changes}); err != nil {
		d.close()
		return notRecorded, err
	}
	e.catalog.add(d.entry)
	return position, nil
}

func (e *Engine) parse(en *entry, text []byte, limits Limits) (_ *draft, err error) {
	if err := schema.CheckName(string(en.kind), en.name); err != nil {
		return nil, err
	}
	d := &draft{entry: en}
	switch en.kind {
	case Table:
		if d.table, err = schema.ParseTable(text, limits.Fields, limits.Rank); err == nil {
			d.definition, d.device = schema.Encode(d.table), d.table.Device
		}
	case Variable:
		if schema.IsWeights(text) {
			d.weights, err = schema.ParseWeights(text, limits.Rank)
			d.definition, d.device = schema.Encode(d.weights), e.config.Host.Name()
		} else if d.variable, d.initial, err = schema.ParseVariable(text, limits.Rank, cmp.Or(limits.ReplyBytes, math.MaxInt)); err == nil {
			d.definition, d.device = schema.Encode(d.variable), d.variable.Device
		}
	case Graph:
		err = e.compile(e.catalog.find, e.catalog.byName[Graph], en, text, limits)
	default:
		err = fault.Invalid.Errorf("unknown kind")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.label(), err)
	}
	return d, nil
}

// create gives a new thing its epoch. It gives a table or variable its memory, and returns its first changes.
func (e *Engine) create(d *draft) ([]effect.Change, error) {
	if d.epoch = newEpoch(); d.kind == Graph {
		return nil, nil
	}
	place, err := e.device(d.device)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.label(), err)
	}
	if err := e.reserve(d, place); err != nil || d.initial == nil {
		return nil, err
	}
	first := d.resource.(*buffer.Variable).Initial(d.initial)
	if err := e.replayChange(d.resource, first); err != nil {
		d.close()
		return nil, err
	}
	return []effect.Change{first}, nil
}

// reserve takes the memory of a table or variable, and makes its routes. A device's fault stops the engine.
func (e *Engine) reserve(d *draft, place device.Device) (err error) {
	if d.kind == Variable && place.Name() == device.Disk {
		return fault.Invalid.Errorf("%s: only a table can be on disk, since a variable is always read whole", d.label())
	}
	home := buffer.Home{Name: d.name, Epoch: d.epoch, Host: e.config.Host, Device: place, Logger: e.config.Logger}
	if d.device = place.Name(); d.kind == Table {
		d.alarm = &alarm{engine: e}
		home.Now, home.Alarm = e.config.Clock.Now, d.alarm.set
		d.alarm.table, err = buffer.NewTable(home, d.table)
		d.resource = d.alarm.table
	} else if d.weights != nil {
		d.device = e.config.Host.Name()
		d.resource, err = buffer.NewWeights(home, d.weights)
	} else {
		d.resource, err = buffer.NewVariable(home, d.variable.Spec())
	}
	if err != nil {
		return cmp.Or(e.stopOn(place.Err()), err)
	}
	d.programs = e.routes(d.entry)
	return nil
}

// unlimitedWork is scratch memory for the engine's own use.
func (e *Engine) unlimitedWork() *device.Work {
	return &device.Work{Host: e.config.Host, Limit: math.MaxInt}
}

// Tune changes a table's min_size and rate_limit to those in a JSON patch. A null rate_limit removes it.
func (e *Engine) Tune(table string, patch []byte) error {
	return e.change(func() (int64, error) {
		en, err := e.find(Table, table)
		if err != nil {
			return notRecorded, err
		}
		if err := e.admitDefinition(len(patch)); err != nil {
			return notRecorded, err
		}
		tuned, err := en.table.Tuned(patch)
		if err != nil {
			return notRecorded, fmt.Errorf("%s: %w", en.label(), err)
		}
		return e.retune(en, tuned)
	})
}

// checkOnlyTuned checks that a table which has its memory may be stored with another definition, as replay will.
func (en *entry) checkOnlyTuned(tuned *schema.Table) error {
	if difference := en.differenceFrom(&draft{entry: &entry{definition: schema.Encode(tuned)}}); difference != "" {
		return fault.Conflict.Errorf("%s would no longer match its definition: its %s", en.label(), difference)
	}
	return nil
}

func (e *Engine) retune(en *entry, tuned *schema.Table) (position int64, err error) {
	retuned := en.effect()
	if retuned.JSON = schema.Encode(tuned); string(retuned.JSON) == string(en.definition) {
		return notRecorded, nil
	}
	if err := en.checkOnlyTuned(tuned); err != nil {
		return notRecorded, err
	}
	position, err = e.transact(en.resource, buffer.Write, func(r *run) {
		r.tx.Tune(en.resource.(*buffer.Table), tuned)
		r.effects.Definitions = []effect.Definition{retuned}
	})
	if err != nil {
		return notRecorded, err
	}
	e.catalog.mu.Lock()
	defer e.catalog.mu.Unlock()
	en.table, en.definition = tuned, retuned.JSON
	return position, nil
}

// transact runs one step of the engine's own on a resource, and leaves awaitDurable to the caller.
func (e *Engine) transact(resource buffer.Resource, access buffer.Access, do func(*run)) (position int64, err error) {
	r := e.ownRun(resource, access)
	defer r.release()
	err = r.attempt(func() error {
		do(r)
		return nil
	})
	return r.position, err
}

// commitOwn makes a change of the engine's own to a table, and completes it as a request would.
func (e *Engine) commitOwn(t *buffer.Table, do func(*buffer.Tx) error) error {
	r := e.ownRun(t, buffer.Write)
	defer r.release()
	r.work.Limit = math.MaxInt // nobody could ask for less, and a refusal would last
	defer func() { r.work.Limit = e.limits.WorkingBytes }()
	if err := r.attempt(func() error { return do(&r.tx) }); err != nil {
		return err
	}
	return r.complete()
}

func (e *Engine) ownRun(resource buffer.Resource, access buffer.Access) *run {
	r := e.newRun(context.Background(), &Program{engine: e})
	r.locks, r.tx.Waiter = buffer.Locks{}.With(resource, access), nil
	return r
}
