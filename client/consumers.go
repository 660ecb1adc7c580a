package client

import (
	"context"
	"slices"

	"github.com/replayring/replayring/tensor"
)

// Consume gives a consumer up to n rows, windows or groups: the fields, _id, and _lease if it has a lease.
// Its parameters are at_least, budget, seed, fields, steps, n_step and timeout.
//
// If ctx ends while the reply is on its way, or the server restarts and answers AlreadyApplied, the rows have been given out.
// They come back when their lease ends. A consumer with no lease has finished them.
func (c *Client) Consume(ctx context.Context, table, consumer string, n int, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/consume", nil, append([]Option{Param("consumer", consumer), Param("n", n)}, options...))
}

// Ack finishes the rows of a batch from Consume, and writes any fields or _priority in the same step. It gives _found,
// which is false, with nothing written, for a row whose lease has been lost.
//
// It reads only the batch's _id, _lease and Epoch, as Renew and Release do. For some of the rows, make a Batch of those.
func (c *Client) Ack(ctx context.Context, table, consumer string, leased Batch, values []tensor.Tensor, options ...Option) (Batch, error) {
	return c.callOnLeases(ctx, table, consumer, "/ack", leased, values, options)
}

// Renew starts the time of a batch's leases again, and gives _found. The client renews nothing by itself.
func (c *Client) Renew(ctx context.Context, table, consumer string, leased Batch, options ...Option) (Batch, error) {
	return c.callOnLeases(ctx, table, consumer, "/renew", leased, nil, options)
}

// Release gives a batch's rows back at once, and gives _found. With Param("failed", true) that counts as a failed attempt.
func (c *Client) Release(ctx context.Context, table, consumer string, leased Batch, options ...Option) (Batch, error) {
	return c.callOnLeases(ctx, table, consumer, "/release", leased, nil, options)
}

func (c *Client) callOnLeases(ctx context.Context, table, consumer, verb string, leased Batch, values []tensor.Tensor, options []Option) (Batch, error) {
	leases := slices.DeleteFunc(slices.Clone(leased.Tensors), func(t tensor.Tensor) bool { return t.Name != "_id" && t.Name != "_lease" })
	all := append([]Option{Param("consumer", consumer)}, options...)
	if leased.Epoch != "" && !slices.ContainsFunc(options, func(o Option) bool { return o.name == "epoch" }) {
		all = append(all, Param("epoch", leased.Epoch))
	}
	return c.call(ctx, Table, table, verb, append(leases, values...), all)
}
