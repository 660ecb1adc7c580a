package client

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
)

// Kind is what a name on the server refers to.
type Kind string

// The kinds. Sources can only be described, listed and rewound.
const (
	Table    Kind = "table"
	Variable Kind = "variable"
	Graph    Kind = "graph"
	Source   Kind = "source"
)

// Define makes a thing, or describes it if it exists with this definition. Another definition is a Conflict.
// The definition is JSON text, as a string or bytes, or a value for encoding/json to marshal.
func (c *Client) Define(ctx context.Context, kind Kind, name string, definition any) (Description, error) {
	return c.submit(ctx, http.MethodPut, kind, name, "definition", definition)
}

// Tune changes a table's min_size or rate_limit. The patch takes the same forms as Define's definition.
func (c *Client) Tune(ctx context.Context, table string, patch any) (Description, error) {
	return c.submit(ctx, http.MethodPatch, Table, table, "patch", patch)
}

// submit sends a definition or a patch, which errors call what.
func (c *Client) submit(ctx context.Context, method string, kind Kind, name, what string, document any) (Description, error) {
	var text []byte
	var err error
	switch given := document.(type) {
	case string:
		text = []byte(given)
	case []byte:
		text = given
	default:
		if text, err = json.Marshal(document); err != nil {
			return Description{}, Invalid.errorf("the %s of %s %q: %w", what, kind, name, err)
		}
	}
	return c.describe(ctx, method, kind, name, text)
}

// Describe returns the description of a thing.
func (c *Client) Describe(ctx context.Context, kind Kind, name string) (Description, error) {
	if kind != Variable {
		return c.describe(ctx, http.MethodGet, kind, name, nil)
	}
	// A GET of a variable gives its value, so its description has to come from the list.
	all, err := c.List(ctx, kind)
	if i := slices.IndexFunc(all, func(d Description) bool { return d.Name == name }); i >= 0 {
		return all[i], nil
	}
	return Description{}, cmp.Or[error](err, NotFound.errorf("no %s %q", kind, name))
}

// List describes every thing of a kind, in the order of their names.
func (c *Client) List(ctx context.Context, kind Kind) ([]Description, error) {
	answer, err := c.send(ctx, request{method: http.MethodGet, path: "/v1/" + kind.plural(), mediaType: jsonType})
	if err != nil {
		return nil, err
	}
	var lists map[string][]json.RawMessage
	if err := json.Unmarshal(answer.body, &lists); err != nil {
		return nil, c.unreadable(err)
	}
	all := make([]Description, len(lists[kind.plural()]))
	for i, text := range lists[kind.plural()] {
		if all[i], err = c.parseDescription(text); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// Delete removes a thing. It is a Conflict while a graph or a source uses it.
// If the call has to be repeated, it spares another thing that has been given the name meanwhile.
func (c *Client) Delete(ctx context.Context, kind Kind, name string) error {
	path, err := kind.path(name)
	if err != nil {
		return err
	}
	doomed, err := c.Describe(ctx, kind, name)
	if err != nil {
		return err
	}
	if doomed.Epoch != "" {
		path += "?epoch=" + url.QueryEscape(doomed.Epoch)
	}
	answer, err := c.send(ctx, request{method: http.MethodDelete, path: path, mediaType: jsonType, changes: true})
	// The server names the epoch that it has now. With another one, or with no such name, the thing is gone.
	if answer.status == http.StatusNotFound && answer.outcome == inDoubt || answer.status == http.StatusConflict && cmp.Or(answer.epoch, doomed.Epoch) != doomed.Epoch {
		return nil
	}
	return err
}

// Snapshot has a server with a data directory take a snapshot, waits for it, and returns the server's report.
func (c *Client) Snapshot(ctx context.Context) (json.RawMessage, error) {
	answer, err := c.send(ctx, request{method: http.MethodPost, path: "/v1/snapshot", mediaType: jsonType, wait: untimed})
	if err != nil {
		return nil, err
	}
	return answer.body, nil
}

// describe sends a request whose reply is a description.
func (c *Client) describe(ctx context.Context, method string, kind Kind, name string, body []byte) (Description, error) {
	path, err := kind.path(name)
	if err != nil {
		return Description{}, err
	}
	answer, err := c.send(ctx, request{method: method, path: path, mediaType: jsonType, body: body, changes: method != http.MethodGet})
	if err != nil {
		return Description{}, err
	}
	description, err := c.parseDescription(answer.body)
	description.Created = answer.status == http.StatusCreated
	return description, err
}

func (c *Client) parseDescription(text []byte) (Description, error) {
	description := Description{JSON: text}
	if err := json.Unmarshal(text, &description); err != nil {
		return Description{}, c.unreadable(err)
	}
	return description, nil
}

func (c *Client) unreadable(cause error) error {
	return Internal.errorf("cannot read the answer from %s; is it a replayring server? %w", c.address, cause)
}

func (k Kind) plural() string { return url.PathEscape(string(k)) + "s" }

func (k Kind) path(name string) (string, error) {
	if name == "" {
		return "", Invalid.errorf("the %s's name is empty", k)
	}
	return "/v1/" + k.plural() + "/" + url.PathEscape(name), nil
}
