package graph

import (
	"context"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
)

// pinnedWeights are the weights in a checkpoint. They are followed only so that they are frozen with the rest.
// A version never changes, so the one at that commit is pinned then, and sent afterwards while publishers go on.
type pinnedWeights struct {
	all      []*buffer.Weights
	epochs   map[string]bool
	versions []*buffer.Pinned
}

func pinnedWeightsOf(things []*entry) *pinnedWeights {
	p := &pinnedWeights{epochs: map[string]bool{}}
	for _, en := range things {
		if w, isWeights := en.resource.(*buffer.Weights); isWeights {
			p.all, p.epochs[en.epoch] = append(p.all, w), true
		}
	}
	return p
}

// skipping returns an emit that leaves out what following gives for weights.
func (p *pinnedWeights) skipping(emit func(effect.Change) error) func(effect.Change) error {
	return func(change effect.Change) error {
		if p.epochs[change.Epoch] {
			return nil
		}
		return emit(change)
	}
}

// pin is called while the weights are frozen.
func (p *pinnedWeights) pin() error {
	for _, w := range p.all {
		version, err := w.PinForDump()
		if err != nil {
			return err
		}
		p.versions = append(p.versions, version)
	}
	return nil
}

func (p *pinnedWeights) dump(ctx context.Context, e *Engine, emit func(effect.Change) error) error {
	for i, version := range p.versions {
		err := version.Dump(func(part effect.Change) error {
			if err := e.mayGoOn(ctx); err != nil {
				return err
			}
			for _, later := range p.versions[i+1:] {
				later.Renew()
			}
			return emit(part)
		})
		if version.Release(); err != nil {
			return asConflict(err)
		}
	}
	return nil
}

func (p *pinnedWeights) release() {
	for _, version := range p.versions {
		version.Release()
	}
}
