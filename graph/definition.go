package graph

import (
	"maps"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

type graphDefinition struct {
	Inputs map[string]tensor.Spec `json:"inputs"`
	blockDefinition
}

type blockDefinition struct {
	Nodes   []map[string]jsontext.Value `json:"nodes"`
	Outputs map[string]jsontext.Value   `json:"outputs"`
}

// node is a node's definition while it is compiled. Its op asks for each key that it knows, and checkKeys
// refuses the rest. Keys that hold their default are deleted, so that equivalent definitions compare equal.
type node struct {
	compiler *compiler
	id, op   string
	keys     map[string]jsontext.Value
	asked    map[string]bool
}

// raw returns a key's JSON, or nil if it is absent or null.
func (n *node) raw(key string) jsontext.Value {
	n.asked[key] = true
	if n.keys[key].Kind() == 'n' {
		delete(n.keys, key)
	}
	return n.keys[key]
}

// requiredRaw is raw for a key that must be there.
func (n *node) requiredRaw(key string) jsontext.Value {
	if n.raw(key) == nil {
		n.compiler.invalid("%q is missing", key)
	}
	return n.raw(key)
}

// optional decodes a key's value. It leaves into alone if the key is absent, and after a mistake.
func (n *node) optional(key string, into any) {
	if c, text := n.compiler, n.raw(key); text != nil && c.err == nil {
		defer c.within(strconv.Quote(key))()
		c.check(schema.Decode(text, into))
	}
}

func (n *node) required(key string, into any) {
	n.requiredRaw(key)
	n.optional(key, into)
}

// optionalZero is optional for a key whose default is the zero value.
func optionalZero[T comparable](n *node, key string) T {
	var value, zero T
	if n.optional(key, &value); value == zero {
		delete(n.keys, key)
	}
	return value
}

// oneOrMore is the operand count of an op that takes any number.
const oneOrMore = -1

// operands returns the list "in". It has count elements, and at least one, also after a mistake.
func (n *node) operands(count int) (list []jsontext.Value) {
	if n.required("in", &list); len(list) == 0 || count != oneOrMore && len(list) != count {
		n.compiler.invalid(`"in" has %d operands, and %s takes %d`, len(list), n.op, max(count, 1))
		return make([]jsontext.Value, max(count, 1))
	}
	return list
}

// checkKeys refuses a key that the op did not ask for.
func (n *node) checkKeys() {
	for _, key := range slices.Sorted(maps.Keys(n.keys)) {
		if !n.asked[key] {
			n.compiler.invalid("unknown key %.100q; %s takes %s", key, n.op, listKeys(n.asked))
			return
		}
	}
}
