package graph

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// replacement puts entries in the place of those with their names, all at once, as an alter or a restore does.
// The caller holds catalog.changing from planReplacement until swap has returned.
type replacement struct {
	engine *Engine
	fresh  map[Kind]map[string]*entry // with the graphs that have been compiled again
	marks  []effect.Mark              // of the sources
}

// planReplacement checks that everything can go on with some new entries, and changes nothing.
// Their tables and variables must be reserved. Their graphs have only a definition, and are compiled here.
// It fails with fault.Conflict if another graph or a source could no longer run.
func (e *Engine) planReplacement(fresh []*entry) (*replacement, error) {
	rp := &replacement{engine: e, fresh: map[Kind]map[string]*entry{Table: {}, Variable: {}, Graph: {}}}
	for _, en := range fresh {
		rp.fresh[en.kind][en.name] = en
	}
	for _, step := range []func() error{rp.checkCounts, rp.checkQueues, rp.compileFresh, rp.compileUsers, rp.askSources} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return rp, nil
}

// find is catalog.find as it will be after the swap.
func (rp *replacement) find(kind Kind, name string) (*entry, error) {
	if en := rp.fresh[kind][name]; en != nil {
		return en, nil
	}
	return rp.engine.catalog.find(kind, name)
}

func (rp *replacement) checkCounts() error {
	for _, kind := range Kinds {
		existing := rp.engine.catalog.byName[kind]
		count := len(existing)
		for _, name := range slices.Sorted(maps.Keys(rp.fresh[kind])) {
			if existing[name] != nil {
				continue
			}
			if err := rp.engine.checkRoom(rp.fresh[kind][name], count); err != nil {
				return err
			}
			count++
		}
	}
	return nil
}

// checkQueues keeps a table from becoming a queue, or ceasing to be one. Clients draw ahead from other tables and repeat
// lost samples, and hold a queue's rows for a retry. They could learn of the change only after losing rows.
func (rp *replacement) checkQueues() error {
	for _, name := range slices.Sorted(maps.Keys(rp.fresh[Table])) {
		old, en := rp.engine.catalog.byName[Table][name], rp.fresh[Table][name]
		if old != nil && old.table.Sampler.Consumes() != en.table.Sampler.Consumes() {
			return fault.Conflict.Errorf("%s cannot change in place between a fifo queue and another kind of table, since the clients that are "+
				"sampling it could lose rows; use another name, or stop them and delete the table", old.label())
		}
	}
	return nil
}

func (rp *replacement) compileFresh() error {
	graphs := maps.Clone(rp.engine.catalog.byName[Graph])
	for _, name := range slices.Sorted(maps.Keys(rp.fresh[Graph])) {
		en := rp.fresh[Graph][name]
		delete(graphs, name)
		if err := rp.engine.compile(rp.find, graphs, en, en.definition, rp.engine.limits); err != nil {
			return fmt.Errorf("%s: %w", en.label(), err)
		}
		graphs[name] = en
	}
	return nil
}

// compileUsers compiles again the graphs that use a replaced thing, since a program holds its tables and their columns.
func (rp *replacement) compileUsers() error {
	isReplaced := func(used *entry) bool { return rp.fresh[used.kind][used.name] != nil }
	for _, old := range rp.engine.catalog.all() {
		if isReplaced(old) || !slices.ContainsFunc(old.uses, isReplaced) {
			continue
		}
		en := &entry{kind: Graph, name: old.name, epoch: old.epoch, author: old.author}
		if err := rp.engine.compile(rp.find, nil, en, old.definition, storedLimits); err != nil {
			return fault.Conflict.Errorf("%s could no longer run: %s", en.label(), err.Error())
		}
		rp.fresh[Graph][en.name] = en
	}
	return nil
}

func (rp *replacement) askSources() error {
	for _, s := range rp.engine.catalog.sources {
		en := rp.fresh[s.kind][s.name]
		if en == nil {
			continue
		}
		marks, err := s.vet(en.programs[s.verb])
		if err != nil {
			return fault.Conflict.Errorf("%s could no longer run: %s", s.label, err.Error())
		}
		rp.marks = append(rp.marks, marks...)
	}
	return nil
}

// entries returns all that swap puts in the catalog, in the order of Kinds and then of their names.
func (rp *replacement) entries() []*entry { return inOrder(rp.fresh) }

// replaced returns the entries whose places those take.
func (rp *replacement) replaced() (old []*entry) {
	for _, en := range rp.entries() {
		if found := rp.engine.catalog.byName[en.kind][en.name]; found != nil {
			old = append(old, found)
		}
	}
	return old
}

// swap calls record, which journals the entries and the marks, and unless that fails puts them in the catalog.
// No run has any of the old things meanwhile. They are closed, so the runs which hold or wait for them move on.
func (rp *replacement) swap(record func() error) error {
	var old []buffer.Resource
	for _, en := range rp.replaced() {
		if en.resource != nil {
			old = append(old, en.resource)
		}
	}
	return buffer.CloseAfter(old, func() error {
		err := record()
		if err == nil {
			rp.engine.marks.apply(rp.marks)
			rp.engine.catalog.replace(rp.entries())
		}
		return err
	})
}

// replace adds entries, each in the place of any with its name, whose users it takes over.
func (c *catalog) replace(fresh []*entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, en := range fresh {
		en.users = users{}
		if old := c.byName[en.kind][en.name]; old != nil {
			c.unlist(old)
			en.users = old.users
			old.successor.Store(en)
		}
	}
	for _, en := range fresh {
		c.list(en)
	}
}

// latest returns the entry that has taken this one's place through any replacements, or this one.
func (en *entry) latest() *entry {
	for next := en.successor.Load(); next != nil; next = next.successor.Load() {
		en = next
	}
	return en
}

// outdatedBy reports whether err is that of a transaction which found the entry replaced, and can be tried on the latest.
func (en *entry) outdatedBy(err error) bool {
	return err != nil && en.successor.Load() != nil && errors.Is(err, fault.NotFound)
}

// onLatest calls do with an entry, and again with each one that has replaced it meanwhile.
func (en *entry) onLatest(do func(*entry) error) error {
	for {
		if err := do(en); !en.outdatedBy(err) {
			return err
		}
		en = en.latest()
	}
}

// Latest returns the program that has taken this one's place through any alters and restores, or this one.
// A run moves on to it by itself. Whoever holds a program for long should too, so that the old ones can be freed.
func (p *Program) Latest() *Program {
	if p.mix != nil {
		return p.mix.latest()
	}
	return p.of.latest().programs[p.verb]
}
