package offline

import (
	"context"
	"slices"

	"github.com/replayring/replayring/client"
)

const idsPerRemove = 1 << 12 // so that a request fits a small --max-body

// idRange is the ids of one append, which follow each other.
type idRange struct{ first, count int64 }

// undo follows a failure. It removes what the import has added: its groups, if the table has any, or else its rows.
func (to target) undo(ctx context.Context, appended []idRange, gs *groups) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), overloadWait)
	defer cancel()
	remove := func(call func(context.Context, string, []int64, ...client.Option) (client.Batch, error), ids []int64) error {
		for part := range slices.Chunk(ids, idsPerRemove) {
			if _, err := call(ctx, to.table, part, to.epoch, to.timeout); err != nil {
				return err
			}
		}
		return nil
	}
	if gs != nil {
		var ids []int64
		for _, g := range gs.order[:gs.opened] {
			ids = append(ids, g.given)
		}
		return remove(to.server.RemoveGroups, ids)
	}
	for _, r := range appended {
		ids := make([]int64, r.count)
		for i := range ids {
			ids[i] = r.first + int64(i)
		}
		if err := remove(to.server.Remove, ids); err != nil {
			return err
		}
	}
	return nil
}
