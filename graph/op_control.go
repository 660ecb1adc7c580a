package graph

import (
	"fmt"
	"maps"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

func compileCheck(c *compiler, n *node) compiled {
	flags, message := c.operand(n.operands(1)[0], tensor.Bool), "the check failed"
	n.optional("message", &message)
	return compiled{run: func(r *run) error {
		values, err := device.Read[bool](&r.work, r.registers[flags.register].Span)
		if err == nil && slices.Contains(values, false) {
			return fault.Aborted.Errorf("%s", message)
		}
		return err
	}}
}

func checkScalar(what string, shape []int) error {
	if n := elements(shape); n != 1 && n != unknown {
		return fault.Invalid.Errorf("%s has shape %v, want one value", what, shape)
	}
	return nil
}

// condition reads the flag that decides a cond or a while. If it is on a GPU, that waits for the GPU.
func (r *run) condition(what string, flag *value) (bool, error) {
	array := r.registers[flag.register]
	if err := checkScalar(what, array.Shape); err != nil {
		return false, err
	}
	values, err := device.Read[bool](&r.work, array.Span)
	return err == nil && values[0], err
}

// nested compiles the block under one of a node's keys, and stores it back there in canonical form.
func (c *compiler) nested(n *node, key string, symbols map[string]*symbol) *block {
	var definition blockDefinition
	c.check(c.budget.admit(n.raw(key)))
	n.required(key, &definition)
	b := c.block(key, &definition, symbols)
	if c.err == nil {
		n.keys[key] = schema.Encode(definition)
	}
	return b
}

// branch is one side of a cond.
type branch struct {
	*block
	values []*value // its outputs, in the order of their names
}

// compileCond gives each output a register of its own. A run copies into it from the branch that was taken.
func compileCond(c *compiler, n *node) compiled {
	flag := c.operand(n.requiredRaw("if"), tensor.Bool)
	c.check(checkScalar(`"if"`, flag.shape))
	if n.raw("else") == nil {
		n.keys["else"] = jsontext.Value("{}")
	}
	yes, no := &branch{block: c.nested(n, "then", nil)}, &branch{block: c.nested(n, "else", nil)}
	if !slices.Equal(yes.outputNames(), no.outputNames()) {
		c.invalid("then gives %s and else gives %s, want the same outputs", listKeys(yes.outputs), listKeys(no.outputs))
	}
	results, merged := map[string]*value{}, []*value{}
	for _, name := range yes.outputNames() {
		results[name] = c.merge(name, yes, no)
		merged = append(merged, results[name])
	}
	return compiled{symbol{results: results}, func(r *run) error {
		taken := no
		if holds, err := r.condition(`"if"`, flag); err != nil {
			return err
		} else if holds {
			taken = yes
		}
		err := r.runSteps(taken.steps)
		for i, v := range merged {
			r.registers[v.register] = r.registers[taken.values[i].register]
		}
		return err
	}}
}

// merge resolves an output in both branches, and returns a value whose shape covers both.
func (c *compiler) merge(name string, yes, no *branch) *value {
	var common commonDType
	common.addOutput(yes.block, name)
	common.addOutput(no.block, name)
	a, b := yes.output(name, common.dtype), no.output(name, common.dtype)
	if len(a.shape) != len(b.shape) {
		c.invalid("output %q has shape %v in then and %v in else, want one rank", name, a.shape, b.shape)
	}
	if c.err != nil {
		return placeholder()
	}
	yes.values, no.values = append(yes.values, a), append(no.values, b)
	merged := c.newValue(common.dtype, widen(a.shape, b.shape))
	c.passes(merged, a, b)
	return merged
}

// loop is a compiled while.
type loop struct {
	// These have an element for each state. Its register is set from first before the loop,
	// and from next, which the body computes, after each iteration.
	names              []string
	first, state, next []*value

	test, body *block
	more       *value // the test's "continue"

	// These have an element for each output of the body that is not a state: its value
	// in one iteration, and those of all iterations stacked on a new first axis.
	each, stacked []*value
}

func compileWhile(c *compiler, n *node) compiled {
	var firsts map[string]jsontext.Value
	n.optional("state", &firsts)
	l, states := &loop{names: slices.Sorted(maps.Keys(firsts))}, map[string]*value{}
	for _, name := range l.names {
		first := c.operandAt(fmt.Sprintf("state %.300q", name), firsts[name], 0)
		if c.err != nil {
			return compiled{}
		}
		states[name] = c.newValue(first.dtype, first.shape)
		l.first, l.state = append(l.first, first), append(l.state, states[name])
	}
	// A state starts with the shape of its first value. If the body changes a length, as a concat does, that length
	// becomes unknown, and the blocks are compiled again because what they inferred from it is wrong. That may widen
	// another state. It ends, since a length never becomes known again.
	for nodes := c.nodes; l.compileBlocks(c, n, states); {
		c.nodes = nodes
	}
	for i, next := range l.next {
		c.passes(l.state[i], l.first[i], next)
	}
	results := maps.Clone(states)
	for _, name := range l.body.outputNames() {
		if states[name] == nil && c.err == nil {
			v := l.body.output(name, 0)
			results[name] = c.newValue(v.dtype, slices.Concat([]int{unknown}, v.shape))
			c.passes(results[name], v)
			l.each, l.stacked = append(l.each, v), append(l.stacked, results[name])
		}
	}
	return compiled{symbol{results: results}, l.run}
}

// compileBlocks compiles a loop's test and body, in which "id.name" is a state's current value.
// It reports whether it widened the shape of a state, so that it must be called again.
func (l *loop) compileBlocks(c *compiler, n *node, states map[string]*value) (widened bool) {
	symbols := map[string]*symbol{n.id: {results: states}}
	l.test = c.nested(n, "test", symbols)
	l.more = l.test.output("continue", tensor.Bool)
	if len(l.test.outputs) > 1 {
		c.invalid("test gives %s, want only continue", listKeys(l.test.outputs))
	}
	c.check(checkScalar(`"continue"`, l.more.shape))
	l.body, l.next = c.nested(n, "body", symbols), nil
	for i, v := range l.state {
		next := l.body.output(l.names[i], v.dtype)
		if len(next.shape) != len(v.shape) {
			c.invalid("state %q has shape %v, and the body gives it %v; want one rank", l.names[i], v.shape, next.shape)
		}
		if c.err != nil {
			return false
		}
		shape := widen(v.shape, next.shape)
		widened = widened || !slices.Equal(shape, v.shape)
		l.next, v.shape = append(l.next, next), shape
	}
	return widened
}

// run executes the loop. Before each test it recycles the working memory of the last iteration, except for what is
// still live: the states, the values assigned to variables, and the outputs that iterate has kept for stacking.
func (l *loop) run(r *run) error {
	start := r.work.EnterLoop()
	defer r.work.LeaveLoop()
	var live []device.Array
	history := make([][]device.Array, len(l.each))
	for from := l.first; ; from = l.next {
		live = live[:0]
		for _, v := range from { // read them all before setting any, since the body may swap two states
			live = append(live, r.registers[v.register])
		}
		for i, v := range l.state {
			r.registers[v.register] = live[i]
		}
		live = r.tx.Assigned(live)
		r.work.Recycle(start, live)
		if err := r.runSteps(l.test.steps); err != nil {
			return err
		}
		if more, err := r.condition(`"continue"`, l.more); err != nil {
			return err
		} else if !more {
			return l.stack(r, history)
		}
		if err := l.iterate(r, history); err != nil {
			return err
		}
	}
}

// iterate runs the body once, and adds its outputs to history. The history itself counts as working memory.
func (l *loop) iterate(r *run, history [][]device.Array) error {
	if r.iterations++; r.iterations > r.engine.limits.Iterations {
		return fault.TooLarge.Errorf("the run went past its limit of %d loop iterations", r.engine.limits.Iterations)
	}
	if err := r.runSteps(l.body.steps); err != nil {
		return err
	}
	for i, v := range l.each {
		r.work.Keep(r.registers[v.register].Span)
		history[i] = append(history[i], r.registers[v.register])
	}
	return r.work.Charge(len(l.each) * (elem.Size[device.Array]() + elem.Size[device.Column]()))
}

// stack sets the stacked results, by concatenating each output's history along a new first axis.
func (l *loop) stack(r *run, history [][]device.Array) (err error) {
	for i, v := range l.stacked {
		parts, join := history[i], concatenation(v.dtype, 0)
		if len(parts) == 0 {
			r.registers[v.register] = device.Array{DType: v.dtype, Shape: zeroUnknown(v.shape)}
			continue
		}
		first := parts[0].Shape
		shape := r.work.Shape([]int{1}, first...)
		for j := range parts {
			if !slices.Equal(parts[j].Shape, first) {
				return fault.Invalid.Errorf("an output of the body has shape %v, then %v, and cannot be stacked", first, parts[j].Shape)
			}
			parts[j].Shape = shape
		}
		if r.registers[v.register], err = r.launch(&join, parts); err != nil {
			return err
		}
	}
	return nil
}
