package graph

import (
	"bytes"
	"context"
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// RestoreOptions say how a checkpoint is restored.
type RestoreOptions struct {
	Replace bool // things that exist, which is otherwise fault.Conflict
	Check   bool // do all but the last step, and so change nothing
	// Table, if it is set, is a new name for the checkpoint's only table. Graphs know the old name, so they are left out.
	Table string
}

// Restored names what a checkpoint holds.
type Restored struct {
	Selection
	Graphs []string `json:"graphs"`
}

// Restoration makes the things of a checkpoint anew, under new epochs. Call Apply with each set that
// [Engine.Checkpoint] emitted, then Finish and Publish, and Close in any case. Only Publish changes the engine.
// The sets come from a client, so nothing in them is trusted. After an error only Close is left.
type Restoration struct {
	ctx      context.Context
	engine   *Engine
	grant    *access.Grant
	options  RestoreOptions
	staging  *staging
	throttle *throttle

	names      map[Kind]map[string]*entry
	drafts     map[string]*draft // by the epoch in the checkpoint
	graphs     []*entry
	graphBytes int
	reserved   bool
	largest    int
}

// NewRestoration begins a restore for the holder of a token. It is given up when ctx ends.
func (e *Engine) NewRestoration(ctx context.Context, grant *access.Grant, options RestoreOptions) (*Restoration, error) {
	if !grant.Has(access.Manage) {
		return nil, grant.Lacks(access.Manage, "restore a checkpoint")
	}
	r := &Restoration{ctx: ctx, engine: e, grant: grant, options: options, staging: e.newStaging(), drafts: map[string]*draft{}}
	r.throttle = e.newThrottle()
	r.names = map[Kind]map[string]*entry{Table: {}, Variable: {}, Graph: {}}
	r.staging.unlogged = r.staging.unlogged || options.Check
	return r, nil
}

// Close frees all that has not been published.
func (r *Restoration) Close() { r.staging.close() }

// LargestValue returns the bytes of the largest row, frame or value that a change may hold.
// It is 0 until the memory is reserved.
func (r *Restoration) LargestValue() int { return r.largest }

// Apply takes the next set, and keeps none of its memory.
func (r *Restoration) Apply(set *effect.Set) error {
	if err := r.engine.mayGoOn(r.ctx); err != nil {
		return err
	}
	if len(set.Marks) > 0 {
		return fault.Malformed.Errorf("a checkpoint holds no marks")
	}
	if len(set.Definitions)+len(set.Changes) == 0 {
		return r.reserve()
	}
	for _, definition := range set.Definitions {
		if err := r.define(definition); err != nil {
			return err
		}
	}
	for _, change := range set.Changes {
		d := r.drafts[change.Epoch]
		if d == nil || !r.reserved {
			return fault.Malformed.Errorf("the checkpoint has a change for the epoch %.40q, which its list of things lacks", change.Epoch)
		}
		if err := r.staging.fill(d.resource, change); err != nil {
			return err
		}
		r.throttle.after(change.Bytes())
	}
	return nil
}

func (r *Restoration) define(stored effect.Definition) error {
	en := &entry{kind: Kind(stored.Kind), name: stored.Name, epoch: newEpoch(), author: r.grant}
	if !slices.Contains(Kinds, en.kind) {
		return fault.Malformed.Errorf("the checkpoint defines a thing of the kind %.40q", stored.Kind)
	}
	if err := schema.CheckName(stored.Kind, stored.Name); err != nil {
		return err
	}
	if name := r.options.Table; name != "" {
		if en.kind == Graph {
			return nil
		}
		if en.kind != Table || !r.reserved && len(r.drafts) > 0 {
			return fault.Invalid.Errorf("table=%s needs a checkpoint of one table and no variables, and this one also has %s", name, en.label())
		}
		en.name = name
	}
	if r.reserved && en.kind != Graph {
		return r.retune(en, stored)
	}
	if r.names[en.kind][en.name] != nil || en.kind != Graph && r.drafts[stored.Epoch] != nil {
		return fault.Malformed.Errorf("the checkpoint has the name or the epoch of %s twice", en.label())
	}
	if err := r.engine.checkRoom(en, len(r.names[en.kind])); err != nil {
		return err
	}
	if err := r.mayTake(en); err != nil {
		return err
	}
	if r.names[en.kind][en.name] = en; en.kind == Graph {
		return r.addGraph(en, stored.JSON)
	}
	d, err := r.engine.parseWithinLimits(en, stored.JSON)
	if err != nil {
		return err
	}
	d.initial, r.drafts[stored.Epoch] = nil, d
	return r.checkDeclared(d)
}

// checkDeclared refuses to give another definition to what --config declares, since the server would not start again.
func (r *Restoration) checkDeclared(d *draft) error {
	e := r.engine
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	old := e.catalog.byName[d.kind][d.name]
	if old == nil || !e.isDeclared(d.kind, d.name) {
		return nil
	}
	if difference := old.differenceFrom(d); difference != "" {
		return fault.Conflict.Errorf("%s is declared by --config, and the checkpoint has another definition: its %s", d.label(), difference)
	}
	return nil
}

// addGraph keeps a graph's text. It is compiled last, against the restored things.
func (r *Restoration) addGraph(en *entry, text []byte) error {
	if r.graphBytes += len(text); r.graphBytes > newBudget(r.engine.limits).limit {
		return fault.TooLarge.Errorf("%s: the checkpoint's graphs have more text than the working memory allows for (--max-working-memory)", en.label())
	}
	en.definition, r.graphs = bytes.Clone(text), append(r.graphs, en)
	return r.checkDeclared(&draft{entry: en})
}

// retune takes the definition that a table had at the end of the checkpoint.
func (r *Restoration) retune(en *entry, stored effect.Definition) error {
	first := r.drafts[stored.Epoch]
	if first == nil || first.label() != en.label() {
		return fault.Malformed.Errorf("the checkpoint defines %s after its list of things", en.label())
	}
	tuned, err := r.engine.parseWithinLimits(en, stored.JSON)
	if err != nil {
		return err
	}
	if difference := first.differenceFrom(tuned); difference != "" {
		return fault.Malformed.Errorf("the checkpoint has %s again with another definition: its %s", en.label(), difference)
	}
	first.table, first.definition = tuned.table, tuned.definition
	return nil
}

// mayTake checks that the restore may give a thing its name.
func (r *Restoration) mayTake(en *entry) error {
	if err := r.engine.Permit(r.grant, access.Manage, en.kind, en.name); err != nil {
		return err
	}
	if _, err := r.engine.catalog.find(en.kind, en.name); err == nil && !r.options.Replace {
		return fault.Conflict.Errorf("%s exists; pass replace=true to replace it", en.label())
	}
	return nil
}

// reserve takes the memory of the tables and variables, at the empty set that ends their definitions.
func (r *Restoration) reserve() error {
	if r.reserved {
		return nil
	}
	r.reserved = true
	e := r.engine
	e.catalog.changing.Lock()
	err := (&replacement{engine: e, fresh: r.names}).checkCounts()
	e.catalog.changing.Unlock()
	if err != nil {
		return err
	}
	for _, d := range r.drafts {
		if err := e.restore(d); err != nil {
			return err
		}
		r.largest = max(r.largest, d.resource.LargestSlot())
		if err := r.staging.add(d); err != nil {
			return err
		}
	}
	return nil
}

// Finish follows the last set. It does the slow work that is left, and checks that the state is consistent.
func (r *Restoration) Finish() error {
	if !r.reserved {
		return fault.Malformed.Errorf("the checkpoint ends within its list of things")
	}
	if err := r.staging.resume(); err != nil {
		return err
	}
	for _, d := range r.drafts {
		if t, isTable := d.resource.(*buffer.Table); isTable {
			if err := r.staging.transact(t, func(tx *buffer.Tx) error { return tx.EndRestore(t) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// Publish follows Finish, and makes all the things appear at once.
func (r *Restoration) Publish() (Restored, error) {
	all := inOrder(r.names)
	err := r.engine.change(func() (int64, error) {
		err := r.engine.mayGoOn(r.ctx)
		for i := 0; err == nil && i < len(all); i++ { // again, since the catalog may have changed
			err = r.mayTake(all[i])
		}
		if err == nil && !r.options.Check {
			return r.staging.publish(r.graphs)
		} else if err == nil {
			_, err = r.staging.plan(r.graphs)
		}
		return notRecorded, err
	})
	names := map[Kind][]string{Table: {}, Variable: {}, Graph: {}}
	for _, en := range all {
		names[en.kind] = append(names[en.kind], en.name)
	}
	return Restored{Selection{names[Table], names[Variable]}, names[Graph]}, err
}
