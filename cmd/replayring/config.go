package main

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"go.yaml.in/yaml/v4"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// config is the file that --config names.
type config struct {
	path        string
	definitions map[graph.Kind][]definition
	sources     map[string]ingest.Source
	tokens      access.Tokens
}

// definition is one entry of a section, as JSON.
type definition struct {
	kind  graph.Kind
	name  string
	json  []byte
	lines map[string]int // by how an error names each part; "" is the whole
}

func (d definition) label() string { return fmt.Sprintf("%s %q", d.kind, d.name) }

const sourceKind, tokenKind graph.Kind = "source", "token"

var sections = map[string]graph.Kind{
	"tables": graph.Table, "variables": graph.Variable, "graphs": graph.Graph, "sources": sourceKind, "tokens": tokenKind,
}

// loadConfig reads a file. An empty path gives an empty configuration.
func loadConfig(path string) (*config, error) {
	c := &config{path: path, definitions: map[graph.Kind][]definition{}, sources: map[string]ingest.Source{}}
	if path == "" {
		return c, nil
	}
	if err := c.read(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, d := range c.definitions[sourceKind] {
		source, err := d.source()
		if err != nil {
			return nil, c.locate(d, fmt.Errorf("%s: %w", d.label(), err))
		}
		c.sources[d.name] = source
	}
	return c, nil
}

func (c *config) read() error {
	root, err := readYAML(c.path)
	if err != nil {
		return err
	}
	top, err := section(root, "the file")
	if err != nil {
		return err
	}
	dir := filepath.Dir(c.path)
	for _, part := range top {
		kind, known := sections[part.key.Value]
		if !known {
			return errorAt(part.key, "unknown key %q, want tables, variables, graphs, sources or tokens", part.key.Value)
		}
		entries, err := section(part.value, part.key.Value)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if kind == tokenKind {
				if err := c.addToken(entry, dir); err != nil {
					return err
				}
				continue
			}
			d := definition{kind: kind, name: entry.key.Value}
			if entry.value.Kind != yaml.MappingNode {
				return errorAt(entry.key, "%s needs a definition: keys and values, indented under its name", d.label())
			}
			if d.json, d.lines, err = toJSON(entry, dir); err != nil {
				return err
			}
			c.definitions[kind] = append(c.definitions[kind], d)
		}
	}
	return nil
}

func (d definition) source() (source ingest.Source, err error) {
	if err := schema.Decode(d.json, &source); err != nil {
		return source, err
	}
	for _, key := range []string{"tls", "sasl"} {
		if d.member(key).Kind() == 'n' { // it would mean plain text, to someone who asked for the opposite
			return source, fault.Invalid.Errorf("%q is null; give it keys, or {} for the defaults, or leave it out", key)
		}
	}
	return source, nil
}

// member returns the value of a top-level key, or nil.
func (d definition) member(key string) jsontext.Value {
	var members map[string]jsontext.Value
	_ = json.Unmarshal(d.json, &members) // read has checked that it is an object
	return members[key]
}

// locate adds the file and the line: of the longest path or node that the error names, or else of the definition.
func (c *config) locate(d definition, err error) error {
	text, found := strings.TrimPrefix(err.Error(), d.label()), ""
	for _, phrase := range slices.Sorted(maps.Keys(d.lines)) {
		if len(phrase) > len(found) && strings.Contains(text, phrase) {
			found = phrase
		}
	}
	return fmt.Errorf("%s: line %d: %w", c.path, d.lines[found], err)
}

// placement returns the device that the file gives a table or variable, so that editing it moves restored data.
func (c *config) placement(kind graph.Kind, name string) (device string, ok bool) {
	for _, d := range c.definitions[kind] {
		if d.name == name {
			_ = json.Unmarshal(d.member("device"), &device) // absent is the server's, and apply refuses a wrong kind
			return device, true
		}
	}
	return "", false
}

// openDevices opens the devices that the file names. If restoring were the first to need one that
// cannot be used, the error would blame the data directory.
func (c *config) openDevices(devices *devices) error {
	for _, d := range slices.Concat(c.definitions[graph.Table], c.definitions[graph.Variable]) {
		name, _ := c.placement(d.kind, d.name)
		if _, err := devices.named(name); err != nil {
			return c.locate(d, fmt.Errorf("%s: %w", d.label(), err))
		}
	}
	return nil
}

// apply makes what is missing and starts the sources. If it fails it removes what it made,
// so that a data directory does not come to hold half of a mistaken file.
func (c *config) apply(engine *graph.Engine, options ingest.Options) (sources *ingest.Sources, err error) {
	var made, found []definition
	defer func() {
		if err != nil {
			for _, d := range slices.Backward(made) {
				err = errors.Join(err, engine.Remove(d.kind, d.name))
			}
		}
	}()
	for _, d := range slices.Concat(c.definitions[graph.Table], c.definitions[graph.Variable], c.definitions[graph.Graph]) {
		switch created, err := engine.Define(d.kind, d.name, d.json); {
		case errors.Is(err, fault.Conflict):
			return nil, c.locate(d, fmt.Errorf("%w\n--data-dir holds another definition: make the file agree, "+
				"or start without --config and DELETE the %s", err, d.kind))
		case err != nil:
			return nil, c.locate(d, err)
		case created:
			made = append(made, d)
		case d.kind == graph.Table:
			found = append(found, d)
		}
	}
	for _, d := range found {
		if err := tune(engine, d); err != nil {
			return nil, c.locate(d, err)
		}
	}
	if sources, err = ingest.New(engine, c.sources, options); err != nil {
		for _, d := range c.definitions[sourceKind] {
			if strings.HasPrefix(err.Error(), d.label()) {
				return nil, c.locate(d, err)
			}
		}
		return nil, fmt.Errorf("%s: %w", c.path, err)
	}
	return sources, nil
}

// tune gives a restored table the settings that may differ from its stored definition.
func tune(engine *graph.Engine, d definition) error {
	patch := map[string]jsontext.Value{"min_size": jsontext.Value("1"), "rate_limit": jsontext.Value("null")}
	for key := range patch {
		if value := d.member(key); value != nil && value.Kind() != 'n' {
			patch[key] = value
		}
	}
	return engine.Tune(d.name, schema.Encode(patch))
}
