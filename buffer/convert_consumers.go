package buffer

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/late"
	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file has the steps of a Conversion for what says how far a row has come: its late fields, and its consumers' progress.

// consumerPair is a consumer that both tables have, with the same unit: rows, windows or groups.
type consumerPair struct{ from, to *consumer.Consumer }

func (c *Conversion) pairConsumers() (pairs []consumerPair) {
	for _, to := range c.to.consumers {
		for _, from := range c.from.consumers {
			if from.Name == to.Name && c.from.unitName(from) == c.to.unitName(to) {
				pairs = append(pairs, consumerPair{from, to})
			}
		}
	}
	return pairs
}

// isProgress reports whether a stored column of the original says how far its rows have come.
func (c *Conversion) isProgress(column string) bool {
	return column == late.Column || slices.ContainsFunc(c.consumers, func(pair consumerPair) bool {
		return !isByGroup(pair.from) && column == consumer.ColumnPrefix+pair.from.Name
	})
}

// lateSource is a late field of the new table that the original has too. A row has it if it has what it needs there.
type lateSource struct{ field, needs late.Set }

func (c *Conversion) findLateSources() (sources []lateSource) {
	for _, field := range c.to.columns.Late {
		name := c.to.columns.All[field].Name
		if was, exists := c.from.definition.Fields[name]; exists && was.Late {
			sources = append(sources, lateSource{c.to.late.Of(field), c.from.lateSet([]string{name})})
		} else if exists {
			sources = append(sources, lateSource{field: c.to.late.Of(field)})
		}
	}
	return sources
}

// copyProgress ends the copying of the rows in some slots of the original, which lie in placed.
func (c *Conversion) copyProgress(slots, placed []rows.Slot) {
	t := c.to
	if t.readiness == nil {
		return
	}
	for i, row := range placed {
		if t.late != nil {
			t.late.Replace(row, c.lateFieldsOf(slots[i]))
		}
		for _, pair := range c.consumers {
			if !isByGroup(pair.to) {
				pair.to.CopyProgress(pair.from, slots[i], row, c.inPlace)
			}
		}
		t.readiness.review(row)
	}
}

// lateFieldsOf returns those of the new table's late fields that a row of the original has.
func (c *Conversion) lateFieldsOf(row rows.Slot) (has late.Set) {
	for _, source := range c.lateSources {
		if c.from.lacks(row, source.needs) == 0 {
			has |= source.field
		}
	}
	return has
}
