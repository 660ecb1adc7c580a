package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

type copyCommand struct {
	Table string `arg:"" help:"The table's name."`
	To    string `arg:"" help:"The copy's name."`
	changeFlags
	remoteFlags
}

// Run copies the table, and waits for that.
func (c *copyCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		if c.To == c.Table {
			return answer{}, fault.Invalid.Errorf("the copy has the table's own name; to change a table in place, use `replayring alter`")
		}
		return c.copy(ctx, server, c.Table, c.To)
	})
}

type alterCommand struct {
	Table string `arg:"" help:"The table's name."`
	changeFlags
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*alterCommand) Help() string {
	return "Appends and samples go on meanwhile. The server needs room for the old table and the new one at once. " +
		"Example: replayring alter replay --capacity 2e6 --add value:float32=0 --drop old"
}

// Run alters the table, and waits for that.
func (c *alterCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (answer, error) {
		return c.copy(ctx, server, c.Table, c.Table)
	})
}

// changeFlags say how a copy or an altered table is to differ.
type changeFlags struct {
	Capacity string      `env:"-" placeholder:"ROWS" help:"A new capacity. In a smaller one, evict chooses the rows to keep."`
	Add      []fieldFlag `env:"-" sep:"none" placeholder:"NAME:DTYPE[:SHAPE][@AXIS]=DEFAULT" help:"A new field, such as value:float32=0, latent:float16:4x8=0, note:string=none or, late and ragged, ref:float32@tokens=late. May repeat."`
	Drop     []string    `env:"-" placeholder:"NAME" help:"A field to drop. May repeat."`
	Default  []keyFlag   `env:"-" sep:"none" placeholder:"NAME=VALUE" help:"A default for a field, which appends may then leave out, or null for none. May repeat."`
	Set      []keyFlag   `env:"-" sep:"none" placeholder:"KEY=JSON" help:"Any other key of the definition, such as device=disk, 'sampler={\"kind\":\"prioritized\"}' or sequence=null. May repeat."`
}

func (f *changeFlags) copy(ctx context.Context, server *replay.Client, table, to string) (a answer, err error) {
	changes := replay.Changes{Keys: map[string]any{}, Add: map[string]replay.NewField{}, Drop: f.Drop, Defaults: map[string]any{}}
	for _, given := range f.Default {
		changes.Defaults[given.key] = given.value
	}
	for _, set := range f.Set {
		changes.Keys[set.key] = set.value
	}
	for _, add := range f.Add {
		changes.Add[add.name] = add.NewField
	}
	if f.Capacity != "" {
		if changes.Keys["capacity"], err = schema.ParseInt(f.Capacity); err != nil {
			return a, fmt.Errorf("--capacity: %w", err)
		}
	}
	described, err := server.Copy(ctx, table, to, changes)
	if err != nil {
		return a, err
	}
	a.data = described.JSON
	a.addf("Table %q has %s of %s rows, in %s on %s.", to, whole(described.Size), whole(described.Capacity), byteSize(described.Bytes), described.Device)
	return a, nil
}

// keyFlag is KEY=JSON.
type keyFlag struct {
	key   string
	value any
}

func (f *keyFlag) UnmarshalText(text []byte) error {
	key, value, found := strings.Cut(string(text), "=")
	if !found {
		return fmt.Errorf("got %q, want a name, then =, then its value", text)
	}
	f.key, f.value = key, jsonOrWord(value)
	return nil
}

// jsonOrWord takes what is not JSON for a string, so that a word needs no quotes.
func jsonOrWord(text string) any {
	if json.Valid([]byte(text)) {
		return json.RawMessage(text)
	}
	return text
}

// fieldFlag is NAME:DTYPE=DEFAULT, with any shape after another colon, and then any axis after @.
// The default "late" makes a late field. That of a string is its text, whatever it is.
type fieldFlag struct {
	name string
	replay.NewField
}

func (f *fieldFlag) UnmarshalText(text []byte) error {
	field, value, found := strings.Cut(string(text), "=")
	field, axis, isRagged := strings.Cut(field, "@")
	parts := strings.Split(field, ":")
	if !found || len(parts) < 2 || len(parts) > 3 || isRagged && axis == "" {
		return fmt.Errorf("got %q, want NAME:DTYPE=DEFAULT or NAME:DTYPE:SHAPE=DEFAULT, such as latent:float16:4x8=0 or ref:float32@tokens=late", text)
	}
	if len(parts) == 3 {
		for word := range strings.SplitSeq(parts[2], "x") {
			length, err := strconv.Atoi(word)
			if err != nil {
				return fmt.Errorf("the shape is %q, want lengths such as 8 or 4x8", parts[2])
			}
			f.Shape = append(f.Shape, length)
		}
	}
	switch f.name, f.Ragged = parts[0], axis; {
	case parts[1] == "string":
		f.IsString, f.Default = true, value
		return nil
	case value == "late":
		f.Late = true
	default:
		f.Default = jsonOrWord(value)
	}
	return f.DType.UnmarshalText([]byte(parts[1]))
}
