package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	replay "github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/schema"
)

func sortedKeys[V any](values map[string]V) []string { return slices.Sorted(maps.Keys(values)) }

func describeFields(a *answer, value jsontext.Value) {
	var fields map[string]schema.Field
	_ = json.Unmarshal(value, &fields) // the client has read their dtypes and shapes already
	for _, name := range sortedKeys(fields) {
		field := fields[name]
		text, fallback := fmt.Sprint(field.DType, " ", field.Shape), string(field.Default)
		if field.IsString {
			text, fallback = "string", quoted(string(field.DefaultElement()))
		} else if field.Ragged != "" {
			text += ", ragged on " + field.Ragged
		}
		if field.Late {
			text += ", late"
		}
		if field.Default != nil {
			text += ", default " + fallback
		}
		a.add("field "+name, text)
	}
}

func describeAxes(a *answer, table replay.Description) {
	for _, name := range sortedKeys(table.Ragged) {
		axis, unit := table.Ragged[name], "steps"
		if table.Forms[name].IsString {
			unit = "bytes"
		}
		a.add("axis "+name, fmt.Sprintf("%s of %s %s used, at most %s in a row", whole(axis.Used), whole(axis.Capacity), unit, whole(axis.Max)))
	}
}

func describeConsumers(a *answer, table replay.Description) {
	for _, name := range sortedKeys(table.Consumers) {
		c := table.Consumers[name]
		text := fmt.Sprintf("by %s, needs %v, order %s, passes %d, hold %t", c.By, c.Needs, c.Order, c.Passes, c.Hold)
		if c.Lease.Duration > 0 {
			text += fmt.Sprintf(", lease %s, attempts %d", durationText(c.Lease), c.Attempts)
		}
		if c.Stride > 0 {
			text += fmt.Sprint(", stride ", c.Stride)
		}
		a.add("consumer "+name, text)
		a.add("", fmt.Sprintf("%s available, %s leased; %s finished, %s expired", whole(c.Available), whole(c.Leased), whole(c.Finished), whole(c.Expired)))
		if c.Lacks != "" {
			a.add("", c.Lacks)
		}
	}
}

func describeGroups(a *answer, table replay.Description) {
	g := table.Groups
	text := fmt.Sprintf("size %d, min %d", g.Size, g.Min)
	if g.Timeout.Duration > 0 {
		text += ", timeout " + durationText(g.Timeout)
	}
	if g.MaxOpen > 0 {
		text += fmt.Sprint(", max_open ", g.MaxOpen)
	}
	a.add("groups", text)
	a.add("", fmt.Sprintf("%s; %s dropped", groupsNow(table), whole(g.Dropped)))
	if g.Open > 0 {
		a.add("", fmt.Sprint("the oldest has been open for ", time.Duration(g.OldestOpen)*time.Second))
	}
	if g.Below != nil {
		a.add("", fmt.Sprintf("versions below %d have expired", *g.Below))
	}
}

// groupsNow counts a table's groups, or returns "" if it can have none.
func groupsNow(table replay.Description) string {
	g := table.Groups
	if g == nil {
		return ""
	}
	return fmt.Sprintf("%s open, %s sealed, %s live", whole(g.Open), whole(g.Sealed), whole(g.Live))
}

// droppedRows lists the reasons for which a table has dropped rows, or returns "" if it has dropped none.
func droppedRows(table replay.Description) string {
	var counts []string
	for _, reason := range sortedKeys(table.Dropped) {
		if rows := table.Dropped[reason]; rows > 0 {
			counts = append(counts, reason+" "+whole(rows))
		}
	}
	return strings.Join(counts, ", ")
}

// durationText writes a time as definitions do.
func durationText(d replay.Duration) string {
	text, _ := schema.Duration(d.Duration).MarshalText() // it cannot fail
	return string(text)
}
