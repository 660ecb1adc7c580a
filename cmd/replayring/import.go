package main

import (
	"context"
	"os"
	"time"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/offline"
)

type importCommand struct {
	Table     string        `arg:"" help:"The table's name."`
	File      string        `arg:"" help:"A safetensors or .npz file with an array for each field, a Parquet file or a folder of them, an HDF5 file of D4RL, d3rlpy or robomimic, a LeRobot dataset's folder, or a Minari dataset's folder or id."`
	Fields    []string      `env:"-" placeholder:"NAME" help:"The arrays to import, separated by commas. A nested name stands for all that it holds. Default: all."`
	Capacity  count         `env:"-" help:"Of a table that is made. Default: the exported table's, or else the file's rows."`
	Overwrite bool          `env:"-" help:"Let the table evict rows if the file does not fit."`
	OneStream bool          `env:"-" help:"For a table with episodes and a file without _stream: the rows follow each other in time."`
	Timeout   time.Duration `env:"-" help:"How long each append may wait for the table's consumers."`

	EpisodeSteps count  `group:"Other formats" env:"-" help:"The environment's time limit, for an HDF5 file that has no timeouts."`
	FilterKey    string `group:"Other formats" env:"-" help:"Import only the demonstrations that this key of a robomimic file's mask lists."`
	Stream       string `group:"Other formats" env:"-" placeholder:"COLUMN" help:"The column of a Parquet file whose value tells the episodes apart."`
	Episodes     []int  `group:"Other formats" env:"-" placeholder:"NUMBER" help:"The episodes of a LeRobot dataset to import, separated by commas. Default: all."`
	pythonFlag
	progressFlag
	remoteFlags
}

type pythonFlag struct {
	Python string `group:"Other formats" default:"python3" placeholder:"PROGRAM" help:"A Python that has replayring, with the format's extra. The command that pip installs names its own."`
}

// Help is the command's longer description, for kong.
func (*importCommand) Help() string {
	return "A table that does not exist is made, from the definition in an exported file or else from the arrays. " +
		"The whole file is checked before any row is appended. Example: replayring import replay saved.npz --capacity 1000000"
}

// options returns the flags that were given for a format's reader.
func (c *importCommand) options() map[string]any {
	options := map[string]any{}
	if c.EpisodeSteps != 0 {
		options["episode_steps"] = int(c.EpisodeSteps)
	}
	if c.FilterKey != "" {
		options["filter_key"] = c.FilterKey
	}
	if c.Stream != "" {
		options["stream"] = c.Stream
	}
	if c.Episodes != nil {
		options["episodes"] = c.Episodes
	}
	return options
}

// Run appends the file's rows.
func (c *importCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		draw, end := c.bar()
		defer end()
		done, err := offline.Import{
			Server: server, Table: c.Table, Path: c.File, Fields: c.Fields, Capacity: int(c.Capacity),
			Overwrite: c.Overwrite, OneStream: c.OneStream, Timeout: c.Timeout, Progress: draw,
			Python: offline.Python{Program: c.Python, Options: c.options(), Progress: c.shown(), Log: os.Stderr},
		}.Run(ctx)
		a := answer{data: done}
		if done.Created {
			a.addf("Made the table %s.", c.Table)
		}
		a.addf("Appended %s rows to %s, which holds %s.", whole(done.Rows), c.Table, whole(done.Size))
		for _, name := range done.Ignored {
			a.addf("Left out %s, which this table does not keep.", name)
		}
		for _, note := range done.Notes {
			a.addf("Note: %s.", note)
		}
		return a, err
	})
}
