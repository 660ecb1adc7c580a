package main

import (
	"context"
	"os"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/offline"
)

type exportCommand struct {
	Table     string `arg:"" help:"The table's name."`
	File      string `arg:"" help:"A name that ends in .safetensors, .npz or .parquet."`
	Overwrite bool   `env:"-" help:"Replace the file if it exists."`
	pythonFlag
	progressFlag
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*exportCommand) Help() string {
	return "The file holds the rows that the table has at the start, oldest first, with their ids, priorities, streams and groups, " +
		"and the table's definition. It does not hold what consumers have finished or leased, as a checkpoint does. " +
		"It appears whole or not at all. Exporting is not sampling, and leaves a queue as it is."
}

// Run writes the file.
func (c *exportCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		draw, end := c.bar()
		defer end()
		done, err := offline.Export{
			Server: server, Table: c.Table, Path: c.File, Overwrite: c.Overwrite, Progress: draw,
			Python: offline.Python{Program: c.Python, Progress: c.shown(), Log: os.Stderr},
		}.Run(ctx)
		a := answer{data: done}
		a.addf("Wrote %s rows of %s to %s (%s).", whole(done.Rows), c.Table, c.File, byteSize(done.Bytes))
		if done.Newer > 0 {
			a.addf("%s rows were appended meanwhile, and are not in the file.", whole(done.Newer))
		}
		return a, err
	})
}
