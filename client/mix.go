package client

import (
	"context"
	"strconv"
	"strings"

	"github.com/replayring/replayring/tensor"
)

// Part is one table's share of a mixed batch. Its options are those of Sample, and hold for this table alone.
type Part struct {
	Table   string
	N       int
	Options []Option
}

// Mix draws one batch from several tables, atomically. It gives what Sample does, for the fields that the tables
// share, and _table: each row's place among the parts. The options hold for every part that does not have its own.
func (c *Client) Mix(ctx context.Context, parts []Part, options ...Option) (Batch, error) {
	return c.UpdateAndMix(ctx, parts, nil, options...)
}

// UpdateAndMix first applies the tensors _id and _table of an earlier batch, with _priority or any of its fields.
// Rows of a table that has no priorities take none.
func (c *Client) UpdateAndMix(ctx context.Context, parts []Part, update []tensor.Tensor, options ...Option) (Batch, error) {
	names, all := make([]string, len(parts)), append([]Option{}, options...)
	for place, part := range parts {
		if names[place] = part.Table; part.Table == "" || strings.Contains(part.Table, ",") {
			return Batch{}, Invalid.errorf("part %d has the table %q, want one table's name", place, part.Table)
		}
		for _, own := range append([]Option{Param("n", part.N)}, part.Options...) {
			all = append(all, Option{own.name + "." + strconv.Itoa(place), own.value})
		}
	}
	return c.call(ctx, Table, strings.Join(names, ","), "/mix", update, all)
}
