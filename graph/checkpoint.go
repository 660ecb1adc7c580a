package graph

import (
	"bytes"
	"context"
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
)

// Selection names some tables and variables.
type Selection struct {
	Tables    []string `json:"tables"`
	Variables []string `json:"variables"`
}

// Checkpoint emits some tables and variables, or all if only is nil, as they are at one commit near its end.
// Traffic goes on, and it holds no lock during emit, which must not keep a set's memory.
//
// The sets have at most one item each: the definitions of the tables and variables, an empty set, their changes, and then
// the definitions of the tables that were tuned meanwhile, and of the graphs that use only those things.
// A graph that the token may not see is left out. A [Restoration] takes the sets.
func (e *Engine) Checkpoint(ctx context.Context, grant *access.Grant, only *Selection, emit func(*effect.Set) error) error {
	things, definitions, err := e.selected(grant, only)
	if err != nil {
		return err
	}
	if err := emitDefinitions(definitions, emit); err != nil {
		return err
	}
	if err := emit(&effect.Set{}); err != nil {
		return err
	}
	emitChange := func(change effect.Change) error { return emit(&effect.Set{Changes: []effect.Change{change}}) }
	weights := pinnedWeightsOf(things)
	defer weights.release()
	emitFollowed := weights.skipping(emitChange)
	var rest []effect.Change
	var later []effect.Definition
	err = e.follow(ctx, things, buffer.WithValues, emitFollowed, func(last []effect.Change) error {
		for _, change := range last { // for after the thaw, since emit may stall
			rest = append(rest, change.Clone())
		}
		for i, en := range things {
			if !bytes.Equal(en.definition, definitions[i].JSON) {
				later = append(later, en.effect())
			}
		}
		later = append(later, e.graphsOf(grant, things, only == nil)...)
		return weights.pin()
	})
	if err != nil {
		return err
	}
	for _, change := range rest {
		if err := emitFollowed(change); err != nil {
			return err
		}
	}
	if err := weights.dump(ctx, e, emitChange); err != nil {
		return err
	}
	return emitDefinitions(later, emit)
}

func emitDefinitions(definitions []effect.Definition, emit func(*effect.Set) error) error {
	for one := range slices.Chunk(definitions, 1) {
		if err := emit(&effect.Set{Definitions: one}); err != nil {
			return err
		}
	}
	return nil
}

// selected returns the things of a checkpoint and their definitions, if the token may read them all.
func (e *Engine) selected(grant *access.Grant, only *Selection) (things []*entry, definitions []effect.Definition, err error) {
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	if only == nil {
		if err := grant.CheckAll(access.Read); err != nil {
			return nil, nil, err
		}
		only = &Selection{e.Names(Table), e.Names(Variable)}
	}
	for i, names := range [][]string{only.Tables, only.Variables} {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			if err := e.Permit(grant, access.Read, Kinds[i], name); err != nil {
				return nil, nil, err
			}
			en, err := e.find(Kinds[i], name)
			if err != nil {
				return nil, nil, err
			}
			things, definitions = append(things, en), append(definitions, en.effect())
		}
	}
	return things, definitions, e.available()
}

// graphsOf returns the graphs that use only some things, and that a token may see.
// A graph that uses nothing belongs only in a checkpoint of everything.
func (e *Engine) graphsOf(grant *access.Grant, things []*entry, everything bool) (graphs []effect.Definition) {
	saved := map[*entry]bool{}
	for _, en := range things {
		saved[en] = true
	}
	for _, en := range e.catalog.all() {
		if en.kind == Graph && (everything || len(en.uses) > 0) && e.Permit(grant, access.Describe, Graph, en.name) == nil &&
			!slices.ContainsFunc(en.uses, func(used *entry) bool { return !saved[used] }) {
			graphs = append(graphs, en.effect())
		}
	}
	return graphs
}
