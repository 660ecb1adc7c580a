package client

import (
	"context"

	"github.com/replayring/replayring/tensor"
)

// Open opens n groups of a version, and gives _group. With the parameter timeout, it waits for room under max_open.
// Append takes one of those ids for each row, as _group. Pass it this batch's Epoch too, as the parameter epoch.
func (c *Client) Open(ctx context.Context, table string, n int, version int64, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/open", nil, append([]Option{Param("n", n), Param("version", version)}, options...))
}

// Seal ends open groups as their timeout would, and gives _found.
func (c *Client) Seal(ctx context.Context, table string, groups []int64, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/seal", []tensor.Tensor{Tensor("_group", groups, len(groups))}, options)
}

// RemoveGroups drops groups with their rows, and gives _found for each.
func (c *Client) RemoveGroups(ctx context.Context, table string, groups []int64, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/remove", []tensor.Tensor{Tensor("_group", groups, len(groups))}, options)
}

// Expire drops every group whose version is below a bound. Until the table is cleared, opening such a group is Aborted.
func (c *Client) Expire(ctx context.Context, table string, below int64, options ...Option) error {
	_, err := c.call(ctx, Table, table, "/expire", nil, append([]Option{Param("below", below)}, options...))
	return err
}
