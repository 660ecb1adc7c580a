package client

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strconv"

	"github.com/replayring/replayring/tensor"
)

// slowestLog is in bytes a second. A server with a data directory is silent while it logs a version of weights.
const slowestLog = 10e6

// DefineWeights makes a variable for tensors like these, or describes it if it exists with them. It does not send their Data.
// New weights have no value until the first Publish.
func (c *Client) DefineWeights(ctx context.Context, name string, like []tensor.Tensor) (Description, error) {
	specs := make([]namedSpec, len(like))
	for i, t := range like {
		specs[i] = namedSpec{t.Name, t.DType, append([]int{}, t.Shape...)}
	}
	return c.Define(ctx, Variable, name, weightsDefinition{specs})
}

type weightsDefinition struct {
	Tensors []namedSpec `json:"tensors"`
}

type namedSpec struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int        `json:"shape"`
}

// Layout returns the tensors of weights, in the order of their definition and with no Data.
func (c *Client) Layout(ctx context.Context, weights string) ([]tensor.Tensor, error) {
	path, err := Variable.path(weights)
	if err != nil {
		return nil, err
	}
	answer, err := c.send(ctx, request{method: http.MethodGet, path: path + "/layout", mediaType: jsonType})
	if err != nil {
		return nil, err
	}
	var definition weightsDefinition
	if err := json.Unmarshal(answer.body, &definition); err != nil {
		return nil, c.unreadable(err)
	}
	tensors := make([]tensor.Tensor, len(definition.Tensors))
	for i, spec := range definition.Tensors {
		tensors[i] = tensor.Tensor{Name: spec.Name, DType: spec.DType, Shape: spec.Shape}
	}
	return tensors, nil
}

// Publish makes these tensors, in any order, the next version of weights, and gives _version.
// With the parameter if_version it is a compare-and-swap, which fails with Aborted. With -1 it gives only a first value.
func (c *Client) Publish(ctx context.Context, weights string, tensors []tensor.Tensor, options ...Option) (Batch, error) {
	return c.call(ctx, Variable, weights, "/publish", tensors, options)
}

// Fetch gives the newest version of weights, with all their tensors. It waits as Read does.
func (c *Client) Fetch(ctx context.Context, weights string, options ...Option) (version int64, tensors Batch, err error) {
	answer, err := c.awaitVersion(ctx, weights, "/fetch", options)
	if tensors, err = c.batchOf(answer, err); err != nil {
		return 0, Batch{}, err
	}
	if version, err = strconv.ParseInt(answer.version, 10, 64); err != nil {
		return 0, Batch{}, c.unreadable(err)
	}
	return version, tensors, nil
}

// awaitVersion reads a variable. A wait for a later version ends at once if the variable has another epoch, as after a restore.
func (c *Client) awaitVersion(ctx context.Context, variable, verb string, options []Option) (reply, error) {
	answer, err := c.exchange(ctx, Variable, variable, verb, nil, options)
	if errors.Is(err, Conflict) && slices.ContainsFunc(options, func(o Option) bool { return o.name == "after" }) {
		options = slices.DeleteFunc(slices.Clone(options), func(o Option) bool { return o.name == "after" || o.name == "epoch" })
		return c.exchange(ctx, Variable, variable, verb, nil, options)
	}
	return answer, err
}
