package graph

import (
	"maps"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// This file follows ids through a graph while it is compiled. Ids that come from the graph's inputs may be from before
// a rewind, while those that a run gets from a table are current. A client needs to know which inputs and outputs are ids.

// idTables says which tables a graph's inputs and outputs hold ids of.
type idTables struct {
	Inputs  map[string][]string `json:"inputs"`
	Outputs map[string]string   `json:"outputs"`
}

// lineage says where the elements of a value come from. An input has none, and neither has a constant.
type lineage struct {
	from     []*value
	computed bool   // they are calculated from those values, and are not just some of their elements
	table    string // they are ids that this table gave
}

// passes notes that the elements of a value are taken, unchanged, from those of some others.
func (c *compiler) passes(to *value, from ...*value) {
	c.lineages[to] = lineage{from: append(c.lineages[to].from, from...)}
}

// traceNode notes the lineage of a node's value. The ops that have named results note their own.
func (c *compiler) traceNode(n *node, out *value) {
	if c.err != nil || out == nil || out.dtype == tensor.Bool || n.keys["in"] == nil || n.op == "shape" {
		return
	}
	operands, computed := n.operands(oneOrMore), false
	switch n.op {
	case "reshape", "take", "filter", "slice":
		operands = operands[:1]
	case "where":
		operands = operands[1:]
	case "concat":
	default:
		computed = true
	}
	var from []*value
	for _, operand := range operands {
		if v := c.reference(operand); v == out { // a cast that has nothing to do
			return
		} else if v != nil {
			from = append(from, v)
		}
	}
	c.lineages[out] = lineage{from: from, computed: computed}
}

// ancestry is all that a value's elements come from.
type ancestry struct {
	inputs   []string
	tables   map[string]bool
	computed bool
}

// ancestryOf must wait until the whole graph is compiled, since a loop's body feeds its own start.
func (c *compiler) ancestryOf(v *value) ancestry {
	a, seen := ancestry{tables: map[string]bool{}}, map[*value]bool{v: true}
	for todo := []*value{v}; len(todo) > 0; todo = todo[1:] {
		l := c.lineages[todo[0]]
		if a.computed = a.computed || l.computed; l.table != "" {
			a.tables[l.table] = true
		}
		for _, from := range l.from {
			if !seen[from] {
				seen[from], todo = true, append(todo, from)
			}
		}
	}
	for name, input := range c.inputs {
		if seen[input] {
			a.inputs = append(a.inputs, name)
		}
	}
	return a
}

// traceOutput notes whether a graph's output holds ids of one table, and no others.
func (c *compiler) traceOutput(name string, v *value) {
	if v.dtype != tensor.Int64 {
		return
	}
	if a := c.ancestryOf(v); len(a.tables) == 1 && len(a.inputs) == 0 && !a.computed {
		c.program.ids.Outputs[name] = slices.Collect(maps.Keys(a.tables))[0]
	}
}

// idSource says where the _id of a table's node comes from.
type idSource struct {
	inputs []*value // of the graph
	mixed  bool     // some ids come from the table itself
}

func (c *compiler) traceIDs(table string, ids *value) idSource {
	a := c.ancestryOf(ids)
	source := idSource{mixed: a.tables[table]}
	for _, name := range a.inputs {
		source.inputs = append(source.inputs, c.inputs[name])
		if tables := c.program.ids.Inputs[name]; !slices.Contains(tables, table) {
			c.program.ids.Inputs[name] = append(tables, table)
		}
	}
	return source
}

// lost returns the node's [buffer.Call.Lost]. Where ids are mixed, only those that are among the inputs can be lost.
func (t *tableNode) lost(r *run) (func(id int64) bool, error) {
	if len(t.ids.inputs) == 0 {
		return nil, nil
	}
	isLost := r.lostIDs(t.table)
	if isLost == nil || !t.ids.mixed {
		return isLost, nil
	}
	var sorted [][]int64
	for _, v := range t.ids.inputs {
		given, err := device.ReadAs[int64](&r.work, r.registers[v.register], tensor.Int64)
		if err != nil {
			return nil, err
		}
		ids, err := device.Scratch[int64](&r.work, len(given))
		if err != nil {
			return nil, err
		}
		copy(ids, given)
		slices.Sort(ids)
		sorted = append(sorted, ids)
	}
	return func(id int64) bool {
		return isLost(id) && slices.ContainsFunc(sorted, func(ids []int64) bool {
			_, found := slices.BinarySearch(ids, id)
			return found
		})
	}, nil
}
