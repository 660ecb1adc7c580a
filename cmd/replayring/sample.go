package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

type sampleCommand struct {
	Table   string            `arg:"" help:"The table's name, or several with commas between them, for a mix."`
	N       count             `name:"rows" short:"n" default:"5" env:"-" help:"Rows, or windows, to draw from each table."`
	Fields  []string          `env:"-" mayBeEmpty:"" help:"Only these fields."`
	Seed    string            `env:"-" placeholder:"INT" help:"The same seed draws the same rows."`
	Steps   []string          `env:"-" placeholder:"FIELD:A[:B]" help:"Take a field from the offsets A to B-1 around each row, or from A alone."`
	Pad     string            `env:"-" placeholder:"zeros|edge" help:"What --steps gives where there is no row: zeros, or the nearest row."`
	Param   map[string]string `env:"-" placeholder:"KEY=VALUE" help:"Another parameter of sampling, such as n_step=3. May repeat."`
	Timeout time.Duration     `env:"-" help:"How long to wait for the table to be ready."`
	Consume bool              `env:"-" help:"Allow sampling a queue, which removes the rows."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*sampleCommand) Help() string {
	return "This is a real draw: it counts in the table's figures and against its rate limit. " +
		"Long values are cut short, except with --json. Example: replayring sample replay -n 3 --fields obs,reward"
}

// Run draws a batch and prints a line for each draw.
func (c *sampleCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		tables := strings.Split(c.Table, ",")
		forms, err := c.inspect(ctx, server, tables)
		if err != nil {
			return a, err
		}
		batch, err := c.draw(ctx, server, tables)
		if err != nil {
			return a, err
		}
		if c.JSON {
			var text bytes.Buffer
			err := tensor.WriteRaggedJSON(&text, batch.Tensors, func(name string) tensor.Form { return forms[name] })
			return answer{data: json.RawMessage(text.Bytes())}, err
		}
		slices.SortFunc(batch.Tensors, func(a, b tensor.Tensor) int { return strings.Compare(a.Name, b.Name) })
		a.lines = make([][]string, 1+len(tables)*int(c.N))
		for _, t := range batch.Tensors {
			cell, err := cellsOf(batch.Tensors, t, forms[t.Name])
			if err != nil {
				return a, err
			}
			a.lines[0] = append(a.lines[0], t.Name)
			for row := range len(a.lines) - 1 {
				a.lines[1+row] = append(a.lines[1+row], cell(row))
			}
		}
		return a, nil
	})
}

func (c *sampleCommand) draw(ctx context.Context, server *replay.Client, tables []string) (replay.Batch, error) {
	if len(tables) == 1 {
		return server.Sample(ctx, c.Table, int(c.N), c.options()...)
	}
	var parts []replay.Part
	for _, table := range tables {
		parts = append(parts, replay.Part{Table: table, N: int(c.N)})
	}
	return server.Mix(ctx, parts, c.options()...)
}

// inspect returns the forms of the tables' fields. It refuses to sample a queue without --consume, since that removes the rows.
func (c *sampleCommand) inspect(ctx context.Context, server *replay.Client, tables []string) (map[string]tensor.Form, error) {
	forms := map[string]tensor.Form{}
	for _, name := range tables {
		described, err := server.Describe(ctx, replay.Table, name)
		var table struct{ Sampler schema.Sampler }
		if err := cmp.Or(err, json.Unmarshal(described.JSON, &table)); err != nil {
			return nil, err
		}
		if table.Sampler.Consumes() && !c.Consume {
			return nil, fault.Conflict.Errorf("table %q is a queue, so its reader would lose these rows; pass --consume to take them, or export it to look", name)
		}
		maps.Copy(forms, described.Forms)
	}
	return forms, nil
}

func (c *sampleCommand) options() []replay.Option {
	options := []replay.Option{replay.Param("timeout", c.Timeout)}
	if c.Fields != nil {
		for i, name := range c.Fields {
			c.Fields[i] = strings.TrimSpace(name)
		}
		options = append(options, replay.Param("fields", c.Fields))
	}
	if c.Seed != "" {
		options = append(options, replay.Param("seed", c.Seed))
	}
	if c.Steps != nil {
		options = append(options, replay.Param("steps", c.Steps))
	}
	if c.Pad != "" {
		options = append(options, replay.Param("pad", c.Pad))
	}
	for key, value := range c.Param {
		options = append(options, replay.Param(key, value))
	}
	return options
}
