package graph

import (
	"cmp"
	"context"
	"errors"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// follow emits some tables and variables in parts while traffic goes on, holding no lock meanwhile. See [buffer.Copier].
//
// It ends by calling last with the parts that bring them to one commit. During that call they stay at that commit,
// with their writers waiting, and catalog.changing is held. So last must be brief, and must not wait for the journal.
func (e *Engine) follow(ctx context.Context, things []*entry, detail buffer.Detail,
	emit func(effect.Change) error, last func(rest []effect.Change) error,
) error {
	var resources []buffer.Resource
	for _, en := range things {
		resources = append(resources, en.resource)
	}
	work, throttle := e.unlimitedWork(), e.newThrottle()
	copier := buffer.NewCopier(work, resources, detail)
	defer copier.Close()
	for done := false; !done; {
		err := copier.CatchUp(func(part effect.Change) error {
			if err := e.mayGoOn(ctx); err != nil {
				return err
			}
			return emit(part)
		}, throttle.after)
		if err == nil {
			done, err = e.whileFrozen(ctx, copier, last)
		}
		if err != nil {
			return cmp.Or(e.stopOn(work.Err()), e.available(), asConflict(err))
		}
	}
	return nil
}

// whileFrozen calls last, unless the copier has fallen behind again.
func (e *Engine) whileFrozen(ctx context.Context, copier *buffer.Copier, last func(rest []effect.Change) error) (done bool, err error) {
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	defer copier.Thaw()
	rest, ok, err := copier.Freeze()
	if err = cmp.Or(err, e.mayGoOn(ctx)); err != nil || !ok {
		return false, err
	}
	return true, last(rest)
}

// asConflict explains the error of a resource that was closed while it was followed.
func asConflict(err error) error {
	if errors.Is(err, fault.NotFound) {
		return fault.Conflict.Errorf("%s, or replaced, while it was being copied", err.Error())
	}
	return err
}

// mayGoOn returns the reason to give up a long task, if there is one.
func (e *Engine) mayGoOn(ctx context.Context) error {
	if err := abandoned(ctx); err != nil {
		return err
	}
	if e.draining.Err() != nil {
		return errShuttingDown
	}
	return e.available()
}
