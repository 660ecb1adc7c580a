package client

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/replayring/replayring/tensor"
)

// Option is a parameter of a call.
type Option struct{ name, value string }

// Param sets one of a route's parameters: Param("beta", 0.4), Param("timeout", time.Second),
// Param("fields", []string{"obs"}), Param("epoch", batch.Epoch). The server refuses one that it does not know.
// A graph takes the Epoch of a table's batch as Param("epoch.TABLE", batch.Epoch).
func Param(name string, value any) Option {
	if list, isList := value.([]string); isList {
		return Option{name, strings.Join(list, ",")}
	}
	return Option{name, fmt.Sprint(value)}
}

// Steps makes Sample and Get give a field from the rows at the offsets from one up to, but not including, another
// in each row's stream, and add _mask.FIELD. Give one for each field. Param("pad", "edge") repeats the nearest row
// where there is none.
func Steps(field string, from, to int) Option {
	return Option{"steps", fmt.Sprintf("%s:%d:%d", field, from, to)}
}

// Step is Steps for one offset, and adds no axis to the field.
func Step(field string, offset int) Option {
	return Option{"steps", fmt.Sprintf("%s:%d", field, offset)}
}

// addTo adds the option to the query of a call. Of the epochs in the batch of a graph or a mix, it takes those that the call has use for.
func (o Option) addTo(query url.Values, namesTables bool, name string) {
	table, isNamed := strings.CutPrefix(o.name, "epoch.")
	if o.name != "epoch" && !isNamed || !strings.Contains(o.value, "=") {
		query.Add(o.name, o.value)
		return
	}
	if !isNamed {
		table = name
	}
	found := false
	for item := range strings.SplitSeq(o.value, ",") {
		switch of, epoch, _ := strings.Cut(item, "="); {
		case namesTables && !isNamed:
			query.Add("epoch."+of, epoch)
		case of == table:
			query.Add(o.name, epoch)
		default:
			continue
		}
		found = true
	}
	if !found { // the batch is not from this table, so let the server refuse it
		query.Add(o.name, o.value)
	}
}

// Append adds one row or a batch to a table, and gives _id. The rows may include _priority, _stream, _step, _group and _has.FIELD.
// The _id is -1 for a row whose group is not open. With no _group, Param("version", v) makes whole groups of the rows.
// With Param("offline", true), a rate limit neither holds the rows nor counts them.
func (c *Client) Append(ctx context.Context, table string, rows []tensor.Tensor, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/append", rows, options)
}

// Sample draws n rows or windows, and gives the fields, _id, _probability and _weight.
func (c *Client) Sample(ctx context.Context, table string, n int, options ...Option) (Batch, error) {
	return c.UpdateAndSample(ctx, table, nil, n, options...)
}

// UpdateAndSample applies what Update takes and then samples, atomically and in one round trip.
func (c *Client) UpdateAndSample(ctx context.Context, table string, priorities []tensor.Tensor, n int, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/sample", priorities, append([]Option{Param("n", n)}, options...))
}

// Update takes _id with any fields or _priority, and gives the old values and _found.
func (c *Client) Update(ctx context.Context, table string, rows []tensor.Tensor, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/update", rows, options)
}

// Get gives the rows with these ids, and _found. Its parameters are n_step, gamma, steps and pad.
func (c *Client) Get(ctx context.Context, table string, ids []int64, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/get", []tensor.Tensor{Tensor("_id", ids, len(ids))}, options)
}

// Scan gives rows in id order. Its parameters are from, newest and n.
func (c *Client) Scan(ctx context.Context, table string, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/scan", nil, options)
}

// Episode gives the stored rows of the episode that a row is in, in order and as far as the gaps on either side.
// There are none if that row is gone.
func (c *Client) Episode(ctx context.Context, table string, id int64, options ...Option) (Batch, error) {
	return c.Scan(ctx, table, append([]Option{Param("episode", id)}, options...)...)
}

// Remove takes out the rows with these ids, and gives _found, as it was before the call.
func (c *Client) Remove(ctx context.Context, table string, ids []int64, options ...Option) (Batch, error) {
	return c.call(ctx, Table, table, "/remove", []tensor.Tensor{Tensor("_id", ids, len(ids))}, options)
}

// Clear empties a table. Ids do not restart.
func (c *Client) Clear(ctx context.Context, table string, options ...Option) error {
	_, err := c.call(ctx, Table, table, "/clear", nil, options)
	return err
}

// Read gives a variable's value and _version. With the parameters after and timeout, it waits for a later version.
// With epoch too, that wait ends at once if the variable has been restored or made again. Of weights it gives only _version.
func (c *Client) Read(ctx context.Context, variable string, options ...Option) (Batch, error) {
	return c.batchOf(c.awaitVersion(ctx, variable, "", options))
}

// Assign sets a variable to a tensor of any name, and gives old, new and _version.
// With the parameter if_version it is a compare-and-swap, which fails with Aborted.
func (c *Client) Assign(ctx context.Context, variable string, value tensor.Tensor, options ...Option) (Batch, error) {
	value.Name = "value"
	return c.call(ctx, Variable, variable, "/assign", []tensor.Tensor{value}, options)
}

// Run runs a graph, and gives its outputs.
func (c *Client) Run(ctx context.Context, graph string, inputs []tensor.Tensor, options ...Option) (Batch, error) {
	return c.call(ctx, Graph, graph, "/run", inputs, options)
}

// replies decodes with no limits: the server has applied its own, which the user can raise.
var replies = tensor.Decoder{Limits: tensor.Limits{Rank: math.MaxInt32, Tensors: math.MaxInt32, HeaderBytes: math.MaxInt32}}

// call sends a request to any data route, and decodes the reply.
func (c *Client) call(ctx context.Context, kind Kind, name, verb string, inputs []tensor.Tensor, options []Option) (Batch, error) {
	return c.batchOf(c.exchange(ctx, kind, name, verb, inputs, options))
}

// exchange sends a request to any data route. It gives a change a writer and a seq, so that a retry applies once.
// Even a sample needs them, since sampling a queue removes rows.
func (c *Client) exchange(ctx context.Context, kind Kind, name, verb string, inputs []tensor.Tensor, options []Option) (reply, error) {
	path, err := kind.path(name)
	if err != nil {
		return reply{}, err
	}
	r := request{method: http.MethodPost, mediaType: safetensorsType}
	if verb == "" || verb == "/fetch" {
		r.method = http.MethodGet
	}
	if r.body, err = encode(inputs); err != nil {
		return reply{}, err
	}
	query := url.Values{}
	for _, option := range options {
		option.addTo(query, kind == Graph || verb == "/mix", name)
	}
	r.wait, _ = time.ParseDuration(query.Get("timeout")) // the server refuses a bad one
	if verb == "/publish" {
		r.wait = time.Duration(len(r.body)/slowestLog) * time.Second
	}
	r.needsReady = slices.Contains([]string{"", "/fetch", "/append", "/sample", "/mix", "/run", "/consume", "/open"}, verb)
	r.changes = !slices.Contains([]string{"", "/fetch", "/get", "/scan"}, verb)
	var answer reply
	var w writer
	if r.changes && !query.Has("writer") {
		pool := &c.writers
		if verb == "/sample" || verb == "/mix" {
			pool = &c.samplers
		}
		var after string
		w, after = pool.take()
		defer func() { pool.put(w, answer.outcome) }()
		query.Add("writer", w.name)
		query.Add("seq", strconv.FormatInt(w.seq, 10))
		if after != "" && !query.Has("after") {
			query.Add("after", after)
		}
	}
	r.path = path + verb + "?" + query.Encode()
	answer, err = c.send(ctx, r)
	if answer.outcome == refusedSoFar && w.name != "" {
		answer, err = c.withdraw(ctx, w, r, err)
	}
	return answer, err
}

// batchOf decodes the reply of a data route, unless that has failed.
func (c *Client) batchOf(answer reply, err error) (Batch, error) {
	if err != nil {
		return Batch{}, err
	}
	outputs, err := replies.Safetensors(answer.body)
	if err != nil {
		return Batch{}, c.unreadable(err)
	}
	return Batch{Tensors: outputs, Epoch: cmp.Or(answer.timeline, answer.epoch)}, nil
}

// encode copies the tensors, because net/http may still read a body after its call has returned.
func encode(inputs []tensor.Tensor) ([]byte, error) {
	if len(inputs) == 0 {
		return nil, nil
	}
	for _, t := range inputs {
		if t.DType < tensor.Bool || t.DType > tensor.Float64 {
			return nil, Invalid.errorf("tensor %q has no dtype", t.Name)
		}
		if size, ok := (tensor.Spec{DType: t.DType, Shape: t.Shape}).Size(); !ok || size != len(t.Data) {
			return nil, Invalid.errorf("tensor %q has %d values of %s, which is not the shape %v",
				t.Name, len(t.Data)/t.DType.Size(), t.DType, t.Shape)
		}
	}
	inputs, err := withLengthsOnce(inputs)
	if err != nil {
		return nil, err
	}
	return slices.Concat(tensor.EncodeSafetensors(inputs)...), nil
}
