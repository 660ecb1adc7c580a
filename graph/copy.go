package graph

import (
	"cmp"
	"context"
	"fmt"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// CopyRequest asks for a copy of a table. With To the same as From, it asks to alter the table in place.
type CopyRequest struct {
	Grant    *access.Grant
	From, To string
	Patch    []byte // JSON with the keys of the definition that are to differ; may be empty

	// These are conditions on the original, unless they are nil.
	Epoch   *string
	Altered *int64 // how often it has been altered
}

// Copy fills a new table with the rows of another while traffic goes on, and then gives it its name at one commit.
// It needs room for both tables. If it fails, or ctx ends, nothing has changed.
func (e *Engine) Copy(ctx context.Context, request CopyRequest) error {
	c := &copying{engine: e, CopyRequest: request, staging: e.newStaging()}
	defer c.staging.close()
	if err := e.change(c.begin); err != nil || c.draft == nil {
		return err
	}
	if err := c.staging.add(c.draft); err != nil {
		return err
	}
	if err := c.staging.resume(); err != nil {
		return err
	}
	c.conversion = buffer.NewConversion(c.original.resource.(*buffer.Table), c.draft.resource.(*buffer.Table))
	if err := e.follow(ctx, []*entry{c.original}, buffer.SlotsOnly, func(change effect.Change) error {
		c.conversion.Note(change)
		return c.catchUp(ctx)
	}, func(rest []effect.Change) error {
		for _, change := range rest {
			c.conversion.Note(change)
		}
		c.conversion.Frozen()
		return c.publish(ctx)
	}); err != nil {
		return c.explain(err)
	}
	return e.awaitDurable(c.position)
}

// explain names the cause of a failure, if that is an alter of the original which ended first.
func (c *copying) explain(err error) error {
	e := c.engine
	e.catalog.changing.Lock()
	defer e.catalog.changing.Unlock()
	if now := e.catalog.byName[Table][c.From]; fault.CodeOf(err) == fault.Conflict && now != nil && now.epoch == c.original.epoch && e.timesAltered(now) > c.timesAltered {
		return fault.Conflict.Errorf("%s was altered by another call while this one was copying it, and this one changed nothing; "+
			"describe it, and try again", now.label())
	}
	return err
}

// copying is a CopyRequest under way.
type copying struct {
	CopyRequest
	engine   *Engine
	staging  *staging
	original *entry
	patch    schema.Patch

	timesAltered int64 // the original, when the request began

	draft      *draft // of the new table; nil if none is needed
	conversion *buffer.Conversion
	position   int64
}

// begin makes every check that it can before a row is copied, and reserves the new table.
// An alter that only tunes the table, or changes nothing, ends here.
func (c *copying) begin() (position int64, err error) {
	e := c.engine
	if err := c.findOriginal(); err != nil {
		return notRecorded, err
	}
	if err := c.checkName(); err != nil {
		return notRecorded, err
	}
	if err := e.admitDefinition(len(c.Patch)); err != nil {
		return notRecorded, err
	}
	if c.patch, err = schema.ParsePatch(c.Patch); err != nil {
		return notRecorded, err
	}
	d := &draft{entry: &entry{kind: Table, name: c.To, epoch: newEpoch(), device: c.original.device}}
	if err := c.define(d); err != nil {
		return notRecorded, err
	}
	if c.patch.Has("device") {
		d.device = d.table.Device
	}
	place, err := e.device(d.device)
	if err != nil {
		return notRecorded, fmt.Errorf("%s: %w", d.label(), err)
	}
	if c.To == c.From {
		if d.epoch = c.original.epoch; c.original.differenceFrom(d) == "" && place.Name() == c.original.device {
			return e.retune(c.original, d.table)
		}
	} else if err := e.checkRoom(d.entry, len(e.catalog.byName[Table])); err != nil {
		return notRecorded, err
	}
	if err := e.reserve(d, place); fault.CodeOf(err) == fault.OutOfSpace && c.To == c.From {
		return notRecorded, fmt.Errorf("%w; an alter needs room for the old table and the new one at once", err)
	} else if err != nil {
		return notRecorded, err
	}
	if _, err := e.planReplacement([]*entry{d.entry}); err != nil { // only to learn early whether graphs and sources could go on
		d.close()
		return notRecorded, err
	}
	c.draft = d
	return notRecorded, nil
}

func (c *copying) findOriginal() (err error) {
	e := c.engine
	if err := cmp.Or(e.Permit(c.Grant, access.Manage, Table, c.From), e.Permit(c.Grant, access.Manage, Table, c.To)); err != nil {
		return err
	}
	if c.original, err = e.find(Table, c.From); err != nil {
		return err
	}
	if c.Epoch != nil {
		if _, _, err := checkEpoch(c.original.label(), c.original.epoch, *c.Epoch); err != nil {
			return err
		}
	}
	if c.timesAltered = e.timesAltered(c.original); c.Altered != nil && *c.Altered != c.timesAltered {
		return fault.Conflict.Errorf("%s has been altered %d times, not %d: describe it again", c.original.label(), c.timesAltered, *c.Altered)
	}
	return nil
}

// checkName checks that the new table may have its name.
func (c *copying) checkName() error {
	e := c.engine
	if c.To != c.From {
		if taken := e.catalog.byName[Table][c.To]; taken != nil {
			return fault.Conflict.Errorf("%s exists; delete it, or give the copy another name", taken.label())
		}
		return schema.CheckName(string(Table), c.To)
	}
	if e.isDeclared(Table, c.From) {
		return fault.Conflict.Errorf("%s is declared by --config, which would no longer match it at the next start; "+
			"alter it on a server that is started without that declaration, and then make the file agree", c.original.label())
	}
	return nil
}

// isDeclared reports whether the server's configuration file declares a table or variable.
func (e *Engine) isDeclared(kind Kind, name string) (declared bool) {
	if e.config.Placement != nil {
		_, declared = e.config.Placement(kind, name)
	}
	return declared
}

// define gives a draft the original's definition as it is now, with the patch.
func (c *copying) define(d *draft) error {
	table, err := c.original.table.Patched(c.patch, c.engine.limits.Fields, c.engine.limits.Rank)
	if err != nil {
		return fmt.Errorf("%s: %w", d.label(), err)
	}
	if d.resource != nil {
		if err := d.checkOnlyTuned(table); err != nil {
			return err
		}
	}
	d.table, d.definition = table, schema.Encode(table)
	return nil
}

// catchUp copies all the rows that the conversion knows of.
func (c *copying) catchUp(ctx context.Context) error {
	for more := true; more; {
		if err := c.engine.mayGoOn(ctx); err != nil {
			return err
		}
		if err := c.staging.transact(c.draft.resource, func(tx *buffer.Tx) (err error) {
			more, err = c.conversion.Step(tx)
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

// publish completes the new table while the original is frozen, and puts it in the catalog.
func (c *copying) publish(ctx context.Context) (err error) {
	// The name may have been taken meanwhile, and the original tuned.
	if err := cmp.Or(c.checkName(), c.define(c.draft)); err != nil {
		return err
	}
	if err := c.staging.transact(c.draft.resource, func(tx *buffer.Tx) error {
		tx.Tune(c.draft.resource.(*buffer.Table), c.draft.table)
		return nil
	}); err != nil {
		return err
	}
	if err := c.catchUp(ctx); err != nil {
		return err
	}
	c.position, err = c.staging.publish(nil)
	return err
}

// timesAltered returns how often a thing has been altered. It needs catalog.changing.
func (e *Engine) timesAltered(en *entry) (count int64) {
	if t, isTable := en.resource.(*buffer.Table); isTable {
		_, _ = e.transact(t, buffer.Read, func(r *run) { count = r.tx.Figures(t).Altered }) // it fails only on an engine that has stopped
	}
	return count
}
