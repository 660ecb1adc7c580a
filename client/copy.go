package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"

	"github.com/replayring/replayring/tensor"
)

// Changes say how a copy is to differ from its original. The zero value is no change.
type Changes struct {
	// Keys replace those of the definition, each whole. A nil value removes its key.
	Keys map[string]any
	// Add, Drop and Defaults change some fields, and leave the others. They do not combine with the key "fields".
	Add      map[string]NewField
	Drop     []string
	Defaults map[string]any // each as in NewField, or nil to take a field's default away
}

// NewField is a field to add. Default is its value in the rows that are there, and in later ones that leave it out.
// A late field has none, and those rows lack it.
type NewField struct {
	tensor.Spec
	Default  any    `json:"default"`          // a number or a bool, "NaN", "Infinity" or "-Infinity", or a string's text
	Ragged   string `json:"ragged,omitempty"` // its axis
	Late     bool   `json:"late,omitempty"`
	IsString bool   `json:"-"` // in place of a Spec
}

func (f NewField) written() fieldJSON {
	written := fieldJSON{f.DType.String(), f.Shape, f.Ragged, f.Late, f.Default}
	if f.IsString {
		written.DType = stringType
	}
	return written
}

// Copy makes a new table with the rows of another, under the same ids, while traffic goes on. It is a Conflict if the name is taken.
// The call lasts as long as the copying does, which is given up if ctx ends. A request that may have arrived is not sent again.
func (c *Client) Copy(ctx context.Context, table, to string, changes Changes) (Description, error) {
	path, err := Table.path(table)
	if err != nil {
		return Description{}, err
	}
	original, err := c.Describe(ctx, Table, table)
	if err != nil {
		return Description{}, err
	}
	patch, err := changes.patch(original)
	if err != nil {
		return Description{}, Invalid.errorf("table %q: %w", table, err)
	}
	// The count keeps the patch from dropping a field that somebody has just added.
	path += "/copy?" + url.Values{"to": {to}, "epoch": {original.Epoch}, "altered": {fmt.Sprint(original.Altered)}}.Encode()
	answer, err := c.send(ctx, request{method: http.MethodPost, path: path, mediaType: jsonType, body: patch, wait: untimed, changes: true, once: true})
	if err != nil {
		return Description{}, err
	}
	description, err := c.parseDescription(answer.body)
	description.Created = answer.status == http.StatusCreated
	return description, err
}

// Alter is Copy in place: the table keeps its name and its epoch, and loses nothing that is appended meanwhile.
// The server needs room for the old table and the new one at once.
func (c *Client) Alter(ctx context.Context, table string, changes Changes) (Description, error) {
	return c.Copy(ctx, table, table, changes)
}

func (changes Changes) patch(original Description) ([]byte, error) {
	keys := map[string]any{}
	if maps.Copy(keys, changes.Keys); len(changes.Add)+len(changes.Drop)+len(changes.Defaults) == 0 {
		return json.Marshal(keys)
	}
	if _, given := keys["fields"]; given {
		return nil, errors.New(`give either all its "fields", or some to add, drop or give defaults`)
	}
	var described struct {
		Fields map[string]map[string]json.RawMessage
	} // as text, which keeps their defaults exact
	if err := json.Unmarshal(original.JSON, &described); err != nil {
		return nil, err
	}
	fields := map[string]any{}
	for name, field := range described.Fields {
		fields[name] = field
	}
	for name, field := range changes.Add {
		if fields[name] = field.written(); described.Fields[name] != nil {
			return nil, fmt.Errorf("cannot add %q, which is a field already", name)
		}
	}
	for _, name := range changes.Drop {
		if delete(fields, name); described.Fields[name] == nil {
			return nil, fmt.Errorf("cannot drop %q, which is no field", name)
		}
	}
	for name, value := range changes.Defaults {
		field, kept := fields[name].(map[string]json.RawMessage)
		if !kept {
			return nil, fmt.Errorf("there is a default for %q, which is not among the fields that stay", name)
		}
		text, err := json.Marshal(value)
		if err != nil {
			return nil, fmt.Errorf("the default of %q: %w", name, err)
		}
		if field["default"] = text; string(text) == "null" {
			delete(field, "default")
		}
	}
	keys["fields"] = fields
	return json.Marshal(keys)
}
