package main

import (
	"context"
	"fmt"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

type expireCommand struct {
	Table string `arg:"" help:"The table's name."`
	Below string `required:"" env:"-" placeholder:"VERSION" help:"The oldest version to keep."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*expireCommand) Help() string {
	return "Open and leased groups go too. Until the table is cleared, no group with a lower version can be opened, " +
		"and the bound cannot be lowered. Example: replayring expire rollouts --below 120"
}

// Run drops the groups, and says what is left.
func (c *expireCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		below, err := schema.ParseInt(c.Below)
		if err != nil {
			return a, fault.Invalid.Errorf("--below: %w", err)
		}
		if err := server.Expire(ctx, c.Table, int64(below)); err != nil {
			return a, err
		}
		table, err := server.Describe(ctx, replay.Table, c.Table)
		if err != nil {
			return a, fmt.Errorf("the groups were dropped, but the table could not be described: %w", err)
		}
		a.data = table.JSON
		a.addf("Table %q has no group below version %d. It holds %s rows. Groups: %s.", c.Table, below, whole(table.Size), groupsNow(table))
		return a, nil
	})
}
