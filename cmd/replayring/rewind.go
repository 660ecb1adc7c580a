package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	replay "github.com/replayring/replayring/client"
)

type rewindCommand struct {
	Source    string     `arg:"" help:"The source's name."`
	Offset    offsetFlag `xor:"to" required:"" env:"-" placeholder:"N" help:"An offset, earliest or latest."`
	Time      timeFlag   `xor:"to" required:"" env:"-" placeholder:"TIME" help:"A time with its zone, such as 2026-01-31T09:00:00Z, or how long ago, such as 2h."`
	Partition []int32    `env:"-" placeholder:"N" help:"Only this partition. May repeat. Default: all that the server reads."`
	remoteFlags
}

// Help is the command's longer description, for kong.
func (*rewindCommand) Help() string {
	return "The records from there on are applied again, even if the table still has their rows. " +
		"In a Kafka group, run it on each server. Example: replayring rewind actors --time 2h"
}

// Run rewinds the source, and shows where the partitions are then.
func (c *rewindCommand) Run() error {
	return c.ask(func(ctx context.Context, server *replay.Client) (a answer, err error) {
		// A rewind is sent only once, so it is this request that waits for a server that is restoring.
		if _, err := server.Describe(ctx, replay.Source, c.Source); err != nil {
			return a, err
		}
		to := c.Offset.Position
		if to == (replay.Position{}) {
			to = c.Time.Position
		}
		described, err := server.Rewind(ctx, c.Source, to, c.Partition...)
		if err != nil {
			return a, err
		}
		var status struct{ Partitions []partitionStatus }
		err = json.Unmarshal(described.JSON, &status)
		a.data = described.JSON
		a.add("PARTITION", "OFFSET", "LAG")
		for _, p := range status.Partitions {
			if len(c.Partition) == 0 || slices.Contains(c.Partition, p.Partition) {
				a.add(fmt.Sprint(p.Partition), fmt.Sprint(p.Offset), whole(p.Lag))
			}
		}
		return a, err
	})
}

// offsetFlag is an offset, earliest or latest.
type offsetFlag struct{ replay.Position }

func (f *offsetFlag) UnmarshalText(text []byte) error {
	switch offset, err := strconv.ParseInt(string(text), 10, 64); {
	case string(text) == "earliest":
		f.Position = replay.Earliest()
	case string(text) == "latest":
		f.Position = replay.Latest()
	case err == nil && offset >= 0:
		f.Position = replay.AtOffset(offset)
	default:
		return fmt.Errorf("got %q, want an integer of 0 or more, earliest or latest", text)
	}
	return nil
}

// timeFlag is a time in RFC 3339, or a duration before now.
type timeFlag struct{ replay.Position }

func (f *timeFlag) UnmarshalText(text []byte) error {
	at, err := parseTime(string(text), time.Now())
	f.Position = replay.AtTime(at)
	return err
}

func parseTime(text string, now time.Time) (time.Time, error) {
	if ago, err := time.ParseDuration(text); err == nil && ago > 0 {
		return now.Add(-ago), nil
	}
	at, err := time.Parse(time.RFC3339, text)
	if err != nil {
		return at, fmt.Errorf("got %q, want a date and time with its zone, such as 2026-01-31T09:00:00Z or 2026-01-31T10:00:00+01:00, "+
			"or how long ago, such as 90s, 15m or 48h", text)
	}
	return at, nil
}
