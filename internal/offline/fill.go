package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

const (
	cleanUpTime  = 10 * time.Second
	finishTime   = time.Second
	overloadWait = time.Minute
)

// create makes the table and fills it. It sets a max_open that the file's groups are too many for only afterwards.
func (m Import) create(ctx context.Context, rows *plan, definition *schema.Table) (created bool, err error) {
	free := *definition
	if rows.unbounded {
		free.Groups = new(*definition.Groups)
		free.Groups.MaxOpen = nil
	}
	table, err := m.Server.Define(ctx, client.Table, m.Table, schema.Encode(free))
	if err != nil {
		return false, err
	}
	err = m.fill(ctx, rows, definition, table)
	if err == nil && rows.unbounded {
		if _, err = m.Server.Alter(ctx, m.Table, client.Changes{Keys: map[string]any{"groups": definition.Groups}}); err != nil {
			err = fmt.Errorf("setting groups.max_open, which the file's groups are too many for, takes an alter: %w", err)
		}
	}
	if err != nil && table.Created {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
		defer cancel()
		if m.Server.Delete(ctx, client.Table, m.Table) == nil {
			err = fmt.Errorf("%w; the new table was deleted", err)
		}
	}
	return table.Created, err
}

// target is the table that is being filled, with the parameters of each call.
type target struct {
	server         *client.Client
	table          string
	epoch, timeout client.Option
}

// fill appends the rows. If that fails and the plan is undoable, it takes them out again.
func (m Import) fill(ctx context.Context, rows *plan, definition *schema.Table, table client.Description) error {
	to := target{m.Server, m.Table, client.Param("epoch", table.Epoch), client.Param("timeout", cmp.Or(m.Timeout, overloadWait))}
	done, appended, err := m.send(ctx, to, rows, definition)
	if err == nil {
		return m.checkKept(ctx, table)
	}
	if rows.undoable && (done > 0 || rows.groups != nil) {
		failure := to.undo(ctx, appended, rows.groups)
		if failure == nil {
			return fmt.Errorf("stopped after %d of %d rows, and removed them again: %w", done, rows.total, err)
		}
		err = fmt.Errorf("%w; could not remove them again: %s", err, failure.Error())
	}
	if rows.groups != nil {
		err = rows.groups.abandon(ctx, to, err)
	}
	return fmt.Errorf("stopped after %d of %d rows: %w", done, rows.total, err)
}

// send halves its batches for as long as the server finds them too large. It returns how many rows are in, and their ids.
func (m Import) send(interrupt context.Context, to target, rows *plan, definition *schema.Table) (done int, appended []idRange, err error) {
	// A request that is cut off may or may not be applied, so an interrupt gives it a moment to finish.
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(interrupt))
	defer cancel(nil)
	defer context.AfterFunc(interrupt, func() { time.AfterFunc(finishTime, func() { cancel(context.Cause(interrupt)) }) })()
	options := []client.Option{to.epoch, to.timeout}
	if definition.RateLimit != nil { // only then, since it needs more than the role append
		options = append(options, client.Param("offline", true))
	}
	step, axes := unlimited, axesOf(rows.columns)
	err = rows.each(func(end int, chunk []tensor.Tensor) error {
		for done < end {
			if err := context.Cause(interrupt); err != nil {
				return err
			}
			part, rest, err := to.prepare(ctx, chunk, min(step, end-done), axes, rows.groups)
			if err != nil {
				return err
			}
			count := part[0].Shape[0]
			added, err := m.Server.Append(ctx, m.Table, part, options...)
			if count > 1 && isTooMany(err, definition) {
				step = count / 2
				continue
			}
			if err != nil {
				return err
			}
			ids := valuesOf[int64](added.Tensors, "_id")
			if appended = append(appended, idRange{ids[0], int64(count)}); rows.groups != nil {
				err = rows.groups.settle(ctx, to, done, valuesOf[int64](chunk, "_group")[:count], ids)
			}
			if done, chunk = done+count, rest; err != nil {
				return err
			}
			m.Progress("importing", done, rows.total)
		}
		return nil
	})
	return done, appended, err
}

// prepare cuts a batch of at most count rows from a chunk. With groups, it opens theirs and gives the rows their new _group.
func (to target) prepare(ctx context.Context, chunk []tensor.Tensor, count int, axes map[string]string, gs *groups) (part, rest []tensor.Tensor, err error) {
	if gs == nil {
		part, rest = cut(chunk, count, axes)
		return part, rest, nil
	}
	given, err := gs.admit(ctx, to, valuesOf[int64](chunk, "_group")[:count])
	if err != nil {
		return nil, nil, err
	}
	part, rest = cut(chunk, len(given), axes)
	part[indexOf(part, "_group")] = client.Tensor("_group", given, len(given))
	return slices.DeleteFunc(part, func(t tensor.Tensor) bool { return t.Name == "_version" }), rest, nil
}

// isTooMany reports whether an append may go with fewer rows. With groups, or where a consumer holds, a batch is invalid
// if it could never fit, and a conflict if it leaves a consumer too few rows to go on.
func isTooMany(err error, definition *schema.Table) bool {
	mustFit := definition.Groups != nil || definition.Holds()
	return errors.Is(err, client.TooLarge) || mustFit && (errors.Is(err, client.Invalid) || errors.Is(err, client.Conflict))
}

// checkKept fails if another writer has filled a ring of frames or an axis meanwhile, which evicts rows.
func (m Import) checkKept(ctx context.Context, before client.Description) error {
	if m.Overwrite {
		return nil
	}
	table, err := m.Server.Describe(ctx, client.Table, m.Table)
	if evicted := table.EvictedEarly - before.EvictedEarly; err == nil && evicted > 0 {
		return fault.Conflict.Errorf("a ring of frames or an axis of table %q filled up during the import, and evicted %d rows; raise its capacity, or allow overwrite",
			m.Table, evicted)
	}
	return err
}
