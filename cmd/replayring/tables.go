package main

import (
	"context"
	"encoding/json"
	"slices"

	replay "github.com/replayring/replayring/client"
)

type tablesCommand struct{ remoteFlags }

// Run lists the tables.
func (c *tablesCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		tables, err := server.List(ctx, replay.Table)
		if err != nil {
			return a, err
		}
		described := make([]json.RawMessage, len(tables))
		heads := []string{"NAME", "SIZE", "CAPACITY", "APPENDED", "SAMPLED", "MEMORY", "DEVICE", "EVICTED EARLY"}
		if !slices.ContainsFunc(tables, func(t replay.Description) bool { return t.EvictedEarly > 0 }) {
			heads = heads[:len(heads)-1]
		}
		a.add(heads...)
		for i, t := range tables {
			described[i] = t.JSON
			cells := []string{
				t.Name, whole(t.Size), whole(t.Capacity), whole(t.Appended), whole(t.Sampled), reservedText(t.Bytes, t.DiskBytes), t.Device, whole(t.EvictedEarly),
			}
			a.add(cells[:len(heads)]...)
		}
		a.data = map[string]any{"tables": described}
		return a, nil
	})
}
