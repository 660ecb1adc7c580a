// Package config reads the YAML file that --config names, and applies it to an engine. Its errors give the file and the line.
package config

import (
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

// File is a configuration that has been read. Its tables, variables and graphs are checked only by Apply.
type File struct {
	Sources map[string]ingest.Source
	Tokens  access.Tokens

	path        string
	definitions map[graph.Kind][]definition // in the file's order
}

// definition is one entry of a section, as JSON.
type definition struct {
	kind  graph.Kind
	name  string
	json  []byte
	lines map[string]int // the line of each part, by the phrase that names it in an error; "" is the definition itself
}

func (d definition) label() string { return fmt.Sprintf("%s %q", d.kind, d.name) }

// Source is the kind of a Kafka source, which the engine does not hold.
const Source graph.Kind = "source"

const tokenKind graph.Kind = "token"

var sections = map[string]graph.Kind{
	"tables": graph.Table, "variables": graph.Variable, "graphs": graph.Graph, "sources": Source, "tokens": tokenKind,
}

// Load reads a file. An empty path gives an empty configuration.
func Load(path string) (*File, error) {
	f := &File{path: path, definitions: map[graph.Kind][]definition{}, Sources: map[string]ingest.Source{}}
	if path == "" {
		return f, nil
	}
	if err := f.read(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, d := range f.definitions[Source] {
		source, err := d.source()
		if err != nil {
			return nil, f.locate(d, fmt.Errorf("%s: %w", d.label(), err))
		}
		f.Sources[d.name] = source
	}
	return f, nil
}

func (f *File) read() error {
	root, err := readYAML(f.path)
	if err != nil {
		return err
	}
	top, err := section(root, "the file")
	if err != nil {
		return err
	}
	dir := filepath.Dir(f.path)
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
				if err := f.addToken(entry, dir); err != nil {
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
			f.definitions[kind] = append(f.definitions[kind], d)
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

// Names lists the file's definitions of a kind, in its order.
func (f *File) Names(kind graph.Kind) (names []string) {
	for _, d := range f.definitions[kind] {
		names = append(names, d.name)
	}
	return names
}

// member returns the value of a top-level key, or nil.
func (d definition) member(key string) jsontext.Value {
	var members map[string]jsontext.Value
	_ = json.Unmarshal(d.json, &members) // read has checked that it is an object
	return members[key]
}

// locate adds the file and the line to an error about a definition. The engine sees only JSON, so the line is found from
// the error's text: it is that of the longest key path or node id that the text names, or else the definition's first.
func (f *File) locate(d definition, err error) error {
	text, found := strings.TrimPrefix(err.Error(), d.label()), ""
	for _, phrase := range slices.Sorted(maps.Keys(d.lines)) {
		if len(phrase) > len(found) && strings.Contains(text, phrase) {
			found = phrase
		}
	}
	return fmt.Errorf("%s: line %d: %w", f.path, d.lines[found], err)
}
