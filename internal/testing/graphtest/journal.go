package graphtest

import (
	"slices"
	"sync"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
)

// Journal keeps its sets in memory.
type Journal struct {
	// Refusal and SyncFailure, unless nil, are what Record and the syncs return.
	Refusal, SyncFailure error

	mu   sync.Mutex
	Sets []*effect.Set
}

// Record implements graph.Journal.
func (j *Journal) Record(set *effect.Set) (int64, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.Refusal != nil {
		return 0, j.Refusal
	}
	kept := &effect.Set{Definitions: slices.Clone(set.Definitions)}
	for _, change := range set.Changes {
		kept.Changes = append(kept.Changes, change.Clone())
	}
	for _, mark := range set.Marks {
		kept.Marks = append(kept.Marks, effect.Mark{Key: mark.Key, Value: slices.Clone(mark.Value)})
	}
	j.Sets = append(j.Sets, kept)
	return int64(len(j.Sets)), nil
}

// AwaitDurable implements graph.Journal.
func (j *Journal) AwaitDurable(int64) error { return j.SyncFailure }

// Sync implements graph.Journal.
func (j *Journal) Sync() error { return j.SyncFailure }

// Stage implements graph.Journal. What is published becomes one set.
func (j *Journal) Stage() (graph.Stage, error) { return &stage{journal: j}, nil }

type stage struct {
	journal *Journal
	changes []effect.Change
}

func (s *stage) Add(changes []effect.Change) error {
	for _, change := range changes {
		s.changes = append(s.changes, change.Clone())
	}
	return nil
}

func (s *stage) Publish(set *effect.Set) (int64, error) {
	return s.journal.Record(&effect.Set{Definitions: set.Definitions, Changes: s.changes, Marks: set.Marks})
}

func (s *stage) Discard() {}

// Restore replays sets into an empty engine, and returns the journal that it goes on with.
func (r *Rig) Restore(sets ...*effect.Set) *Journal {
	r.t.Helper()
	for _, set := range sets {
		r.Check(r.Replay(set))
	}
	j := &Journal{Sets: slices.Clone(sets)}
	r.Check(r.Resume(j))
	r.StartClocks()
	return j
}

// Keep is Record for a dump.
func (j *Journal) Keep(set *effect.Set) error {
	_, err := j.Record(set)
	return err
}
