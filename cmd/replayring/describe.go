package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	replay "github.com/replayring/replayring/client"
)

type describeCommand struct {
	Name string `arg:"" help:"The name of a table, or of what --kind says."`
	Kind string `default:"table" enum:"table,variable,graph,source" env:"-" help:"table, variable, graph or source."`
	remoteFlags
}

// Run shows a definition and its figures, a key to a line.
func (c *describeCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		described, err := server.Describe(ctx, replay.Kind(c.Kind), c.Name)
		if err != nil {
			return a, err
		}
		a.data = described.JSON
		// Read the members one by one, since a map would lose the server's order.
		members := jsontext.NewDecoder(bytes.NewReader(described.JSON))
		if _, err := members.ReadToken(); err != nil {
			return a, err
		}
		for members.PeekKind() == '"' {
			var key string
			var value jsontext.Value
			if err := cmp.Or(json.UnmarshalDecode(members, &key), json.UnmarshalDecode(members, &value)); err != nil {
				return a, err
			}
			describeMember(&a, described, key, value)
		}
		return a, nil
	})
}

// partitionStatus is an item of a source's partitions.
type partitionStatus struct {
	Partition int32  `json:"partition"`
	State     string `json:"state"`
	Offset    int64  `json:"offset"`
	Lag       int64  `json:"lag"`
}

func describeMember(a *answer, described replay.Description, key string, value jsontext.Value) {
	switch {
	case key == "fields":
		describeFields(a, value)
	case key == "ragged":
		describeAxes(a, described)
	case key == "consumers":
		describeConsumers(a, described)
	case key == "groups" && described.Groups != nil:
		describeGroups(a, described)
	case key == "dropped":
		a.add("dropped rows", cmp.Or(droppedRows(described), "0"))
	case key == "partitions":
		var partitions []partitionStatus
		_ = json.Unmarshal(value, &partitions) // what cannot be read is still there with --json
		for _, p := range partitions {
			a.add(fmt.Sprint("partition ", p.Partition), fmt.Sprintf("%s, offset %d, lag %s", p.State, p.Offset, whole(p.Lag)))
		}
	case key == "weights":
		var figures map[string]int64
		_ = json.Unmarshal(value, &figures) // what cannot be read is still there with --json
		a.add("tensors", whole(figures["tensors"]))
		a.add("version", fmt.Sprint(figures["version"]))
	case key == "bytes":
		a.add("memory", byteSize(described.Bytes).String())
	case key == "disk_bytes":
		a.add("on disk", byteSize(described.DiskBytes).String())
	case value.Kind() == '"':
		text, _ := jsontext.AppendUnquote(nil, value) // the decoder has checked it
		a.add(key, string(text))
	default:
		a.add(key, string(value))
	}
}
