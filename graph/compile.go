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

// compiler turns a graph's definition into a program: names become registers, and nodes become steps.
type compiler struct {
	engine  *Engine
	limits  Limits
	entry   *entry
	program *Program
	work    device.Work // for shapes alone
	budget  budget

	inputs map[string]*value
	needed map[need]bool
	scope  *scope
	nodes  int
	effort int      // nodes compiled, counting each time that a loop's shapes had to be widened
	finish []func() // run once every use of every value is known
}

const (
	// maxNesting keeps a definition within JSON's depth limit of 64.
	maxNesting = 20
	// batchAxes is how many more axes than a field a value may have: the batch's and a window's.
	batchAxes = 2
)

func (e *Engine) compile(en *entry, text []byte, limits Limits) error {
	p := newProgram(e, en, "run")
	c := &compiler{engine: e, limits: limits, entry: en, program: p, budget: newBudget(limits), inputs: map[string]*value{}, needed: map[need]bool{}}
	if err := c.budget.admit(text); err != nil {
		return err
	}
	var definition graphDefinition
	if err := schema.Decode(text, &definition); err != nil {
		return err
	}
	if err := c.declareInputs(definition.Inputs); err != nil {
		return err
	}
	b, err := c.block(&definition.blockDefinition, nil)
	if err != nil {
		return err
	}
	for _, name := range b.outputNames() {
		v, err := b.output(name, 0)
		if err != nil {
			return err
		}
		p.outputs = append(p.outputs, output{name, v.register, v.spec()})
	}
	for _, finish := range c.finish {
		finish()
	}
	p.steps = b.steps
	en.definition, en.programs = schema.Encode(definition), map[string]*Program{"run": p}
	c.budget.held += len(en.definition)
	p.held = c.budget.held
	return c.budget.checkAmong(e.catalog.byName[Graph], en.name)
}

// block is a compiled list of nodes. Its outputs are resolved on demand,
// because a literal among them takes the dtype of what it meets.
type block struct {
	compiler *compiler
	scope    *scope
	steps    []step
	outputs  map[string]jsontext.Value
}

// block compiles nodes in a scope of their own, which starts with some symbols.
func (c *compiler) block(definition *blockDefinition, symbols map[string]*symbol) (*block, error) {
	b := &block{compiler: c, scope: &scope{parent: c.scope, symbols: map[string]*symbol{}}, outputs: definition.Outputs}
	maps.Copy(b.scope.symbols, symbols)
	defer c.enter(b.scope)()
	if b.scope.depth() > maxNesting {
		return nil, fault.TooLarge.Errorf("blocks are nested more than %d deep", maxNesting)
	}
	for i, keys := range definition.Nodes {
		n := &node{keys: keys, asked: map[string]bool{}}
		if err := n.required("id", &n.id); err != nil {
			return nil, fmt.Errorf("node %d: %w", i, err)
		}
		run, err := c.node(n)
		if err != nil {
			return nil, fmt.Errorf("node %.140q: %w", n.id, err)
		}
		if run != nil {
			b.steps = append(b.steps, step{n.id, run})
		}
	}
	return b, nil
}

func (c *compiler) enter(s *scope) (leave func()) {
	outer := c.scope
	c.scope = s
	return func() { c.scope = outer }
}

func (b *block) outputNames() []string { return slices.Sorted(maps.Keys(b.outputs)) }

// compiled is what an op makes of a node. A node that needs no work at run time has no run.
type compiled struct {
	symbol
	run func(*run) error
}

func (c *compiler) node(n *node) (func(*run) error, error) {
	if c.nodes, c.effort = c.nodes+1, c.effort+1; c.nodes > c.limits.Nodes || c.effort/16 > c.limits.Nodes {
		return nil, fault.TooLarge.Errorf("the graph has more than the limit of %d nodes", c.limits.Nodes)
	}
	if err := schema.CheckName("node", n.id); err != nil {
		return nil, err
	}
	if c.scope.find(n.id) != nil {
		return nil, fault.Invalid.Errorf("an earlier node has the same id")
	}
	if err := n.required("op", &n.op); err != nil {
		return nil, err
	}
	op := ops[n.op]
	if op == nil {
		return nil, fault.Invalid.Errorf("unknown op %.40q", n.op)
	}
	result, err := op(c, n)
	if err != nil {
		return nil, err
	}
	if result.value != nil && c.inputs[n.id] != nil {
		return nil, fault.Invalid.Errorf("an input has the same name, and would hide this node's value")
	}
	for _, v := range append(slices.Collect(maps.Values(result.results)), result.value) {
		if v != nil && len(v.shape) > c.limits.Rank+batchAxes {
			return nil, fault.TooLarge.Errorf("a result has %d axes, and the limit is %d", len(v.shape), c.limits.Rank+batchAxes)
		}
	}
	c.scope.symbols[n.id] = &result.symbol
	return result.run, cmp.Or(n.checkKeys(), c.budget.check())
}

type opCompiler func(*compiler, *node) (compiled, error)

var ops map[string]opCompiler

// init breaks the cycle from ops through cond and while back to ops.
func init() {
	ops = map[string]opCompiler{
		"size": compileSize, "read": compileRead, "assign": compileAssign, "assign_add": compileAssign,
		"const": compileConst, "cast": compileCast, "where": compileWhere, "matmul": compileMatMul,
		"reshape": compileReshape, "concat": compileConcat, "shape": compileShape, "take": compileTake, "filter": compileFilter,
		"check": compileCheck, "cond": compileCond, "while": compileWhile,
	}
	for _, op := range buffer.Ops {
		if op.IsNode() {
			ops[op.Name] = func(c *compiler, n *node) (compiled, error) { return compileTableOp(c, n, op) }
		}
	}
	for name := range elementwiseOps {
		ops[name] = compileElementwise
	}
	for name := range reductions {
		ops[name] = compileReduce
	}
}

// resource returns the table or variable that a node names, which the program will then lock.
func (c *compiler) resource(n *node, kind Kind, lock buffer.Access, right access.Right) (*entry, error) {
	var name string
	if err := n.required(string(kind), &name); err != nil {
		return nil, err
	}
	if err := c.require(kind, name, right); err != nil {
		return nil, err
	}
	en, err := c.engine.catalog.find(kind, name)
	if err != nil {
		return nil, fault.Invalid.Errorf("%s", err.Error())
	}
	if c.program.locks = c.program.locks.With(en.resource, lock); len(c.program.locks) > len(c.entry.uses) {
		c.entry.uses = append(c.entry.uses, en)
	}
	return en, nil
}
