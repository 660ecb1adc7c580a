package graph

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// compiler turns a graph's definition into a [Program], in one pass over its nodes.
//
// Each node becomes a step, which is a closure. Each tensor becomes a register: an index into an array of which
// every run has its own copy. So names are resolved and dtypes are checked once, here. Shapes are checked as far
// as they are known, and again by each run.
//
// The first mistake is kept in err, and later ones are ignored. After it, the methods return placeholders,
// so an op need not check each call. It must only check err before it relies on a value's rank.
type compiler struct {
	engine  *Engine
	find    finder
	limits  Limits
	entry   *entry
	program *Program
	work    device.Work // only allocates shapes
	budget  budget
	err     error

	inputs   map[string]*value
	needed   map[need]bool
	lineages map[*value]lineage
	scope    *block // the block in which names are being resolved
	nodes    int
	effort   int      // like nodes, but counts a loop's nodes again each time that they are recompiled
	finish   []func() // called at the end, when it is known which values are used
}

type finder func(kind Kind, name string) (*entry, error)

const (
	// maxNesting keeps a definition within JSON's depth limit of 64.
	maxNesting = 20
	// batchAxes is how many axes a value may have beyond the limit for a field: one for the batch, one for a window.
	batchAxes = 2
	// maxEffort is how many times the limit on nodes a graph may compile, counting recompiled loops.
	maxEffort = 16
)

// compile sets a graph's program, and its definition in canonical form. find looks up its tables and variables,
// and its memory must fit beside that of the other graphs.
func (e *Engine) compile(find finder, graphs map[string]*entry, en *entry, text []byte, limits Limits) error {
	p := newProgram(e, en, "run")
	c := &compiler{engine: e, find: find, limits: limits, entry: en, program: p, budget: newBudget(limits), inputs: map[string]*value{}, needed: map[need]bool{}}
	c.lineages, p.ids = map[*value]lineage{}, idTables{map[string][]string{}, map[string]string{}}
	if err := c.budget.admit(text); err != nil {
		return err
	}
	var definition graphDefinition
	if err := schema.Decode(text, &definition); err != nil {
		return err
	}
	c.declareInputs(definition.Inputs)
	b := c.block("", &definition.blockDefinition, nil)
	for _, name := range b.outputNames() {
		v := b.output(name, 0)
		p.outputs = append(p.outputs, output{name: name, register: v.register, spec: v.spec()})
		c.traceOutput(name, v)
	}
	if c.err != nil {
		return c.err
	}
	for _, finish := range c.finish {
		finish()
	}
	p.steps = b.steps
	en.definition, en.programs = schema.Encode(definition), map[string]*Program{"run": p}
	c.budget.held += len(en.definition)
	p.held = c.budget.held
	return c.budget.checkAmong(graphs, en.name)
}

// check records a mistake, if err is one and it is the first.
func (c *compiler) check(err error) { c.err = cmp.Or(c.err, err) }

func (c *compiler) invalid(format string, args ...any) {
	c.check(fault.Invalid.Errorf(format, args...))
}

// within puts a place, such as `node "a"`, before the message of a mistake that is found until leave is called.
func (c *compiler) within(place string) (leave func()) {
	failedBefore := c.err != nil
	return func() {
		if c.err != nil && !failedBefore && place != "" {
			c.err = fmt.Errorf("%s: %w", place, c.err)
		}
	}
}

// block is a compiled list of nodes: the graph's own, or one in a cond or a while.
//
// It is also the scope of their ids. A node sees the earlier nodes of its block and of the blocks around it,
// and may not reuse their ids. Only its outputs are visible outside a block.
type block struct {
	compiler *compiler
	parent   *block
	depth    int
	key      string // such as "then" or "body", or "" for the graph's own
	symbols  map[string]*symbol
	steps    []step
	// outputs stay unresolved until they are asked for, because the dtype of a literal depends on where it is used.
	outputs map[string]jsontext.Value
}

// block compiles a list of nodes in a new scope, which starts with the given symbols.
func (c *compiler) block(key string, definition *blockDefinition, symbols map[string]*symbol) *block {
	b := &block{compiler: c, parent: c.scope, key: key, symbols: map[string]*symbol{}, outputs: definition.Outputs}
	maps.Copy(b.symbols, symbols)
	if b.parent != nil {
		b.depth = b.parent.depth + 1
	}
	defer b.enter()()
	if b.depth > maxNesting {
		c.check(fault.TooLarge.Errorf("blocks are nested more than %d deep", maxNesting))
	}
	for i := 0; i < len(definition.Nodes) && c.err == nil; i++ {
		n := &node{compiler: c, keys: definition.Nodes[i], asked: map[string]bool{}}
		if n.required("id", &n.id); c.err != nil {
			c.err = fmt.Errorf("node %d: %w", i, c.err)
		} else if run := c.node(n); run != nil {
			b.steps = append(b.steps, step{n.id, run})
		}
	}
	return b
}

// enter makes b the compiler's scope, and the place of its mistakes, until leave is called.
func (b *block) enter() (leave func()) {
	c := b.compiler
	outer, leavePlace := c.scope, c.within(b.key)
	c.scope = b
	return func() {
		c.scope = outer
		leavePlace()
	}
}

// find returns what a node's id means in this scope, or nil.
func (b *block) find(id string) *symbol {
	for ; b != nil; b = b.parent {
		if found := b.symbols[id]; found != nil {
			return found
		}
	}
	return nil
}

func (b *block) outputNames() []string { return slices.Sorted(maps.Keys(b.outputs)) }

// compiled is a compiled node: the values that it gives, and the code that computes them.
// run is nil if there is nothing to do at run time, as for a const.
type compiled struct {
	symbol
	run func(*run) error
}

// node compiles a node, adds its id to the scope, and returns its code.
func (c *compiler) node(n *node) func(*run) error {
	defer c.within(fmt.Sprintf("node %.140q", n.id))()
	if c.nodes, c.effort = c.nodes+1, c.effort+1; c.nodes > c.limits.Nodes || c.effort/maxEffort > c.limits.Nodes {
		c.check(fault.TooLarge.Errorf("the graph has more than the limit of %d nodes", c.limits.Nodes))
	}
	c.check(schema.CheckName("node", n.id))
	if c.scope.find(n.id) != nil {
		c.invalid("an earlier node has the same id")
	}
	if n.required("op", &n.op); ops[n.op] == nil {
		c.invalid("unknown op %.40q", n.op)
		return nil
	}
	result := ops[n.op](c, n)
	if result.value != nil && c.inputs[n.id] != nil {
		c.invalid("an input has the same name, and would hide this node's value")
	}
	for _, v := range append(slices.Collect(maps.Values(result.results)), result.value) {
		if v != nil {
			c.checkRank("a result", v.shape)
		}
	}
	n.checkKeys()
	c.traceNode(n, result.value)
	c.check(c.budget.check())
	c.scope.symbols[n.id] = &result.symbol
	return result.run
}

func (c *compiler) checkRank(what string, shape []int) {
	if limit := c.limits.Rank + batchAxes; len(shape) > limit {
		c.check(fault.TooLarge.Errorf("%s has %d axes, and the limit is %d", what, len(shape), limit))
	}
}

type opCompiler func(*compiler, *node) compiled

// ops has the compiler of each op, by name.
var ops map[string]opCompiler

// init fills ops, which cannot have an initializer: cond and while refer back to it.
func init() {
	ops = map[string]opCompiler{
		"size": compileSize, "read": compileRead, "assign": compileAssign, "assign_add": compileAssign,
		"const": compileConst, "cast": compileCast, "where": compileWhere, "matmul": compileMatMul,
		"reshape": compileReshape, "concat": compileConcat, "shape": compileShape, "take": compileTake, "filter": compileFilter, "slice": compileSlice,
		"check": compileCheck, "cond": compileCond, "while": compileWhile,
	}
	for _, op := range buffer.Ops {
		if op.IsNode() {
			ops[op.Name] = func(c *compiler, n *node) compiled { return compileTableOp(c, n, op) }
		}
	}
	for name := range elementwiseOps {
		ops[name] = compileElementwise
	}
	for name := range reductions {
		ops[name] = compileReduce
	}
}

// resource returns the table or variable that a node names, and adds it to the program's locks.
// It returns nil after a mistake.
func (c *compiler) resource(n *node, kind Kind, lock buffer.Access, right access.Right) *entry {
	var name string
	n.required(string(kind), &name)
	c.require(kind, name, right)
	en, err := c.find(kind, name)
	if err != nil {
		c.invalid("%s", err.Error()) // not_found would say that the graph is missing
	}
	if c.err != nil {
		return nil
	}
	if c.program.locks = c.program.locks.With(en.resource, lock); len(c.program.locks) > len(c.entry.uses) {
		c.entry.uses = append(c.entry.uses, en) // the first node that names it
	}
	return en
}
