package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	replay "github.com/replayring/replayring/client"
)

type tablesCommand struct{ remoteFlags }

// optionalColumns are shown if some table has a cell for them.
var optionalColumns = []struct {
	head, blank string
	cell        func(replay.Description) string
}{
	{"AXES", "-", func(t replay.Description) string {
		return listed(t.Ragged, func(axis replay.Axis) string { return fmt.Sprintf("%d%%", 100*axis.Used/max(axis.Capacity, 1)) })
	}},
	{"AVAILABLE", "-", func(t replay.Description) string {
		return listed(t.Consumers, func(c replay.Consumer) string { return whole(c.Available) })
	}},
	{"GROUPS", "-", groupsNow},
	{"DROPPED", "0", droppedRows},
	{"EVICTED EARLY", "0", func(t replay.Description) string {
		if t.EvictedEarly == 0 {
			return ""
		}
		return whole(t.EvictedEarly)
	}},
}

// listed gives each name with a figure of what it names.
func listed[V any](things map[string]V, figure func(V) string) string {
	items := sortedKeys(things)
	for i, name := range items {
		items[i] += " " + figure(things[name])
	}
	return strings.Join(items, ", ")
}

// Run lists the tables.
func (c *tablesCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		tables, err := server.List(ctx, replay.Table)
		if err != nil {
			return a, err
		}
		described := make([]json.RawMessage, len(tables))
		a.add("NAME", "SIZE", "CAPACITY", "APPENDED", "SAMPLED", "MEMORY", "DEVICE")
		for i, t := range tables {
			described[i] = t.JSON
			a.add(t.Name, whole(t.Size), whole(t.Capacity), whole(t.Appended), whole(t.Sampled), reservedText(t.Bytes, t.DiskBytes), t.Device)
		}
		for _, column := range optionalColumns {
			if slices.ContainsFunc(tables, func(t replay.Description) bool { return column.cell(t) != "" }) {
				a.lines[0] = append(a.lines[0], column.head)
				for i, t := range tables {
					a.lines[1+i] = append(a.lines[1+i], cmp.Or(column.cell(t), column.blank))
				}
			}
		}
		a.data = map[string]any{"tables": described}
		return a, nil
	})
}
