package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"go.yaml.in/yaml/v4"

	"github.com/replayring/replayring/internal/fault"
)

// member is one key of a mapping, with its value.
type member struct{ key, value *yaml.Node }

// readYAML parses a file of one document, and returns its root, which is nil if the file is empty.
// The library has then refused repeated keys, bad merges, and aliases that loop or multiply without end.
func readYAML(path string) (root *yaml.Node, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	var documents []yaml.Node
	if err := yaml.Load(text, &documents, yaml.WithAllDocuments()); err != nil {
		return nil, fault.Malformed.Errorf("%s", withoutValues(err))
	}
	for _, document := range documents {
		if len(document.Content) == 0 || document.Content[0].ShortTag() == "!!null" {
			continue
		}
		if root != nil {
			return nil, errorAt(&document, "a second document starts here, want one")
		}
		root = document.Content[0]
		if err := root.Decode(new(any)); err != nil {
			return nil, fault.Malformed.Errorf("%s", withoutValues(err))
		}
	}
	return root, nil
}

var quoted = regexp.MustCompile("(?s) ?[\"'`].*[\"'`]")

// withoutValues returns the YAML library's message without its quotations from the file, which may hold a secret.
// The scanner's and the parser's messages are kept whole, since they quote only what they expected.
func withoutValues(err error) string {
	var cause *yaml.LoadError
	if !errors.As(err, &cause) {
		return quoted.ReplaceAllString(err.Error(), "")
	}
	message := cause.Message
	if cause.Stage != yaml.ScannerStage && cause.Stage != yaml.ParserStage {
		message = quoted.ReplaceAllString(message, "")
	}
	if message == "found character that cannot start any token" { // the library does not say which
		message += "; indent with spaces and not tabs, and quote a text that starts with @, % or `"
	}
	if from := cause.ContextMark.Line; cause.ContextMsg != "" && from != cause.Mark.Line {
		message += fmt.Sprintf(" (%s from line %d)", cause.ContextMsg, from)
	}
	if cause.Mark.Line == 0 {
		return message
	}
	return fmt.Sprintf("line %d: %s", cause.Mark.Line, message)
}

func errorAt(node *yaml.Node, format string, args ...any) error {
	return fault.Invalid.Errorf("line %d: %s", node.Line, fmt.Sprintf(format, args...))
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// section returns the members of a node that must be a mapping or empty.
func section(node *yaml.Node, name string) ([]member, error) {
	if node == nil || node.ShortTag() == "!!null" {
		return nil, nil
	}
	if resolve(node).Kind != yaml.MappingNode {
		return nil, errorAt(node, "%s must be a mapping, as in `name: value`", name)
	}
	return members(node), nil
}

// members lists a mapping's own keys in order, then those that it merges in with <<.
// The library's own merge would lose the keys' lines.
func members(mapping *yaml.Node) (all []member) {
	var merged []member
	for pair := range slices.Chunk(resolve(mapping).Content, 2) {
		switch key, value := resolve(pair[0]), resolve(pair[1]); {
		case key.ShortTag() != "!!merge":
			all = append(all, member{key, value})
		case value.Kind == yaml.MappingNode:
			merged = members(value)
		default:
			for _, base := range value.Content {
				merged = append(merged, members(base)...)
			}
		}
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(append(all, merged...), func(m member) bool {
		defer func() { seen[m.key.Value] = true }()
		return seen[m.key.Value]
	})
}

// converter turns one definition into JSON.
type converter struct {
	dir   string         // for relative paths
	lines map[string]int // of each part, by its path, its field's name or its node's id
}

func toJSON(m member, dir string) (text []byte, lines map[string]int, err error) {
	c := converter{dir, map[string]int{"": m.key.Line}}
	value, err := c.convert(m.value, "")
	if err == nil {
		text, err = json.Marshal(value, json.Deterministic(true))
	}
	return text, c.lines, err
}

func (c converter) convert(node *yaml.Node, at string) (_ any, err error) {
	child := func(step string, line int, value *yaml.Node) (any, error) {
		path := strings.TrimPrefix(at+"."+step, ".")
		if c.lines[strconv.Quote(path)] = line; at != "" { // errors also name a nested key without quotes
			c.lines[path] = line
		}
		if at == "fields" {
			c.lines[fmt.Sprintf("field %q", step)] = line
		}
		return c.convert(resolve(value), path)
	}
	switch tag := node.ShortTag(); {
	case node.Kind == yaml.ScalarNode:
		value, err := scalar(node, c.dir)
		if err != nil {
			return nil, errorAt(node, "%q: %v", at, err)
		}
		return value, nil
	case node.Kind == yaml.SequenceNode && tag == "!!seq":
		list := make([]any, len(node.Content))
		for i, item := range node.Content {
			if list[i], err = child(strconv.Itoa(i), item.Line, item); err != nil {
				return nil, err
			}
		}
		return list, nil
	case node.Kind == yaml.MappingNode && tag == "!!map":
		object := map[string]any{}
		for _, m := range members(node) {
			if m.key.Value == "id" {
				c.lines[fmt.Sprintf("node %q", m.value.Value)] = m.key.Line
			}
			if object[m.key.Value], err = child(m.key.Value, m.key.Line, m.value); err != nil {
				return nil, err
			}
		}
		return object, nil
	}
	return nil, errorAt(node, "a list or a mapping takes no tag")
}
