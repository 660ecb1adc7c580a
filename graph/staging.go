package graph

import (
	"cmp"
	"errors"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
)

// staging fills new tables and variables out of sight, and then publishes them all at once. It is for one goroutine.
// All that they store must come through fill or transact, because the journal keeps only that.
type staging struct {
	engine   *Engine
	drafts   []*draft
	unlogged bool  // it will not be published, or there is no journal
	stage    Stage // nil until the first add, and if it is unlogged
	tx       buffer.Tx
}

// newStaging returns an empty staging, on which close must be called.
func (e *Engine) newStaging() *staging {
	s := &staging{engine: e, unlogged: e.journal == nil}
	s.tx.Work = e.unlimitedWork()
	return s
}

// close frees all that has not been published.
func (s *staging) close() {
	for _, d := range s.drafts {
		d.close()
	}
	if s.stage != nil {
		s.stage.Discard()
	}
	s.drafts, s.stage = nil, nil
}

// add takes over a reserved table or variable, even if it fails. It may wait for a snapshot,
// so the caller must not hold catalog.changing.
func (s *staging) add(d *draft) (err error) {
	if s.drafts = append(s.drafts, d); s.stage == nil && !s.unlogged {
		s.stage, err = s.engine.journal.Stage()
	}
	return err
}

// fill applies a part of a dump to a staged thing. It comes before resume.
func (s *staging) fill(resource buffer.Resource, change effect.Change) error {
	change.Epoch = resource.Epoch()
	if err := s.engine.replayChange(resource, change); err != nil { // first, so that the journal gets nothing that a replay would refuse
		return err
	}
	return s.log(change)
}

func (s *staging) log(changes ...effect.Change) error {
	if s.stage == nil || len(changes) == 0 {
		return nil
	}
	return s.stage.Add(changes)
}

// resume works out what the staged things do not store, and fails if what they store is not consistent.
func (s *staging) resume() error {
	for _, d := range s.drafts {
		if err := d.resume(); err != nil {
			return err
		}
	}
	return nil
}

// transact runs a transaction on a staged thing. It comes after resume.
func (s *staging) transact(resource buffer.Resource, do func(*buffer.Tx) error) error {
	tx := &s.tx
	defer tx.Work.Reset()
	defer tx.End()
	tx.Journaled = s.stage != nil
	err := tx.Begin(buffer.Locks{}.With(resource, buffer.Write))
	if err == nil {
		err = do(tx)
	}
	var changes []effect.Change
	if err == nil {
		changes, err = tx.Prepare()
	}
	if err == nil {
		err = s.log(changes...)
	}
	if err != nil {
		return cmp.Or(s.engine.stopOn(errors.Join(tx.Rollback(), tx.Work.Err())), err)
	}
	tx.Commit()
	return s.engine.stopOn(tx.Work.Wait())
}

// plan checks that the staged things and some new graphs can take the places of those with their names.
// It needs catalog.changing.
func (s *staging) plan(graphs []*entry) (*replacement, error) {
	if err := s.engine.available(); err != nil {
		return nil, err
	}
	var fresh []*entry
	for _, d := range s.drafts {
		fresh = append(fresh, d.entry)
	}
	return s.engine.planReplacement(append(fresh, graphs...))
}

// publish puts the staged things and some new graphs in the catalog, by one record of the journal. It needs
// catalog.changing, and leaves awaitDurable to the caller. If it fails, nothing has changed.
func (s *staging) publish(graphs []*entry) (position int64, err error) {
	rp, err := s.plan(graphs)
	if err != nil {
		return notRecorded, err
	}
	// What is replaced is removed and defined again. So an epoch may get another definition, graphs are
	// compiled anew, and a start-up need not load the old things.
	set := &effect.Set{Marks: rp.marks}
	for _, old := range rp.replaced() {
		set.Definitions = append(set.Definitions, old.removal())
	}
	for _, en := range rp.entries() {
		set.Definitions = append(set.Definitions, en.effect())
	}
	err = rp.swap(func() (err error) {
		if s.stage != nil {
			position, err = s.stage.Publish(set)
		} else {
			position, err = s.engine.record(set)
		}
		return err
	})
	if err != nil {
		return notRecorded, err
	}
	s.drafts = nil
	return position, nil
}
