package main

import (
	"context"
	"errors"
	"strings"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/offline"
)

type restoreCommand struct {
	File    string `arg:"" help:"A checkpoint."`
	Replace bool   `env:"-" help:"Replace the tables, variables and graphs that exist."`
	Check   bool   `env:"-" help:"Only find out whether it would succeed, and what the file holds."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*restoreCommand) Help() string {
	return "All that the checkpoint holds is put back, or nothing is. Running actors and trainers go on with the restored tables."
}

// Run sends the file.
func (c *restoreCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		done, err := offline.Restore(ctx, server, c.File, replay.RestoreOptions{Replace: c.Replace, Check: c.Check})
		if refusal, ok := errors.AsType[*replay.Error](err); ok {
			refusal.Detail = strings.Replace(refusal.Detail, "replace=true", "--replace", 1)
		}
		a := answer{data: done}
		if c.Check {
			a.addf("%s can be restored. Nothing was changed.", c.File)
		} else {
			a.addf("Restored %s.", c.File)
		}
		list := func(kind string, names []string) {
			if len(names) > 0 {
				a.add(kind, strings.Join(names, ", "))
			}
		}
		list("tables", done.Tables)
		list("variables", done.Variables)
		list("graphs", done.Graphs)
		return a, err
	})
}
