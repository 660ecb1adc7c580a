package graphtest

import (
	"context"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
)

// TakeCheckpoint returns the sets of a checkpoint of some things, or of all if only is nil.
func (r *Rig) TakeCheckpoint(only *graph.Selection) []*effect.Set {
	r.t.Helper()
	var saved Journal
	r.Check(r.Checkpoint(context.Background(), nil, only, saved.Keep))
	return saved.Sets
}

// RestoreCheckpoint restores the sets of a checkpoint.
func (r *Rig) RestoreCheckpoint(sets []*effect.Set, options graph.RestoreOptions) error {
	restoration, err := r.NewRestoration(context.Background(), nil, options)
	r.Check(err)
	defer restoration.Close()
	for _, set := range sets {
		if err := restoration.Apply(set); err != nil {
			return err
		}
	}
	if err := restoration.Finish(); err != nil {
		return err
	}
	_, err = restoration.Publish()
	return err
}
