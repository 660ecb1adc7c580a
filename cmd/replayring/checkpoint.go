package main

import (
	"context"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/offline"
)

type checkpointCommand struct {
	File      string   `arg:"" help:"The file to write, such as step-1000.rr."`
	Tables    []string `env:"-" placeholder:"NAME" help:"Save these tables. With neither this nor --variables, everything is saved."`
	Variables []string `env:"-" placeholder:"NAME" help:"Save these variables."`
	Overwrite bool     `env:"-" help:"Replace the file if it exists."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*checkpointCommand) Help() string {
	return "The file holds the tables and variables as they are at one moment, with the graphs that use only them. " +
		"It appears whole or not at all, and actors and trainers go on meanwhile."
}

// Run writes the file.
func (c *checkpointCommand) Run() error {
	var selection *replay.Selection
	if c.Tables != nil || c.Variables != nil {
		selection = &replay.Selection{Tables: c.Tables, Variables: c.Variables}
	}
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		size, err := offline.Checkpoint(ctx, server, selection, c.File, c.Overwrite)
		a := answer{data: map[string]int64{"bytes": size}}
		a.addf("Wrote a checkpoint to %s (%s).", c.File, byteSize(size))
		return a, err
	})
}
