package graph

import (
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/tensor"
)

// callTable runs an op on a table, for a route or a node. If an append has no _stream, stream, unless nil, gives it for every row.
func (r *run) callTable(t *buffer.Table, call buffer.Call, stream *int64) (err error) {
	// A token that may sample under a rate limit can undo any balance already.
	if r.params.IsOffline() && !r.grant.Has(access.Change) {
		return r.grant.Lacks(access.Change, "append offline rows, which pass a rate limit by,")
	}
	if in := call.In; stream != nil && call.Op == buffer.Append && in.Any() && !in.Has(buffer.StreamColumn) {
		if in[buffer.StreamColumn], err = r.integers(r.work.Shape(nil, t.Rows(in)), *stream); err != nil {
			return err
		}
	}
	r.call, r.call.Params = call, &r.params
	return r.tx.Do(t, &r.call)
}

func compileSize(c *compiler, n *node) compiled {
	en := c.resource(n, Table, buffer.Read, access.Describe)
	if en == nil {
		return compiled{}
	}
	t := en.resource.(*buffer.Table)
	return computed(c.newValue(tensor.Int64, nil), func(r *run) (device.Array, error) { return r.integers(nil, int64(r.tx.Size(t))) })
}

// tableNode is a compiled operation on a table.
type tableNode struct {
	table    *buffer.Table
	op       *buffer.Op
	in, out  []*value // by column; nil where there is none
	skip     []bool   // by column: the results that nothing uses, which are not gathered
	params   buffer.Params
	operands []namedOperand // the parameters that are given as operands, and so are known only at run time
	// oneStream says that _stream is a scalar, which applies to every row.
	oneStream       bool
	ids             idSource
	groupsAreInputs bool // whether its _group comes from the graph's inputs alone, and so may be from before a rewind
}

type namedOperand struct {
	name string
	*value
}

func compileTableOp(c *compiler, n *node, op *buffer.Op) compiled {
	var operands map[string]jsontext.Value
	n.optional("in", &operands)
	needs := op
	if len(operands) > 0 {
		needs = op.WithInputs()
	} else if op.NeedsInputs() {
		c.invalid(`"in" is missing or empty`)
	}
	en := c.resource(n, Table, needs.Access, needs.Right)
	if en == nil {
		return compiled{}
	}
	c.program.addTableOp(en, op)
	t := &tableNode{table: en.resource.(*buffer.Table), op: op}
	t.bindInputs(c, operands)
	if t.bindParams(c, n); t.params.IsOffline() {
		c.require(Table, en.name, access.Change)
	}
	if c.err != nil {
		return compiled{}
	}
	c.finish = append(c.finish, func() {
		for _, v := range t.out {
			t.skip = append(t.skip, v == nil || v.register == noRegister)
		}
		if ids := t.givenIDs(); ids != nil {
			t.ids = c.traceIDs(en.name, ids)
		}
		if groups := t.in[buffer.GroupColumn]; groups != nil {
			source := c.traceIDs(en.name, groups)
			if t.groupsAreInputs = len(source.inputs) > 0 && !source.mixed; t.groupsAreInputs {
				c.program.addGrouped(en)
				c.program.namesGroups = append(c.program.namesGroups, en)
			}
		}
	})
	results := t.infer(c)
	for _, ids := range []*value{t.out[buffer.IDColumn], t.out[buffer.GroupColumn]} {
		if ids != nil {
			c.lineages[ids] = lineage{table: en.name}
		}
	}
	return compiled{symbol{results: results}, t.run}
}

// givenIDs returns the value by which the node names rows, or nil if it has none.
func (t *tableNode) givenIDs() *value {
	for _, operand := range t.operands {
		if t.op.Params.ByName[operand.name].IsID {
			return operand.value
		}
	}
	return t.in[buffer.IDColumn]
}

func (t *tableNode) bindInputs(c *compiler, operands map[string]jsontext.Value) {
	columns := t.table.Columns()
	t.in = make([]*value, len(columns))
	c.budget.held += columnCost * len(columns)
	for _, name := range slices.Sorted(maps.Keys(operands)) {
		column, err := t.table.Input(t.op, name)
		if c.check(err); c.err != nil {
			return
		}
		t.in[column] = c.operandAt(strconv.Quote(name), operands[name], columns[column].DType)
	}
	stream := t.in[buffer.StreamColumn]
	t.oneStream = stream != nil && len(stream.shape) == 0
}

// bindParams parses the node's literal parameters, and binds those that name a value.
func (t *tableNode) bindParams(c *compiler, n *node) {
	set, isGiven := &t.op.Params, func(name string) bool { return n.raw(name) != nil }
	t.params = set.DefaultsFor(isGiven)
	if set.Required != "" {
		n.requiredRaw(set.Required)
	}
	c.check(set.CheckNeeds(isGiven))
	for _, name := range slices.Sorted(maps.Keys(set.ByName)) {
		switch given := n.raw(name); {
		case given == nil:
		case given.Kind() == '"' && set.ByName[name].Operand != buffer.NoOperand:
			t.bindOperand(c, name, given)
		default:
			before := t.params
			c.check(set.Set(&t.params, name, paramText(n, name)))
			if name != set.Required && reflect.DeepEqual(before, t.params) { // it holds the default
				delete(n.keys, name)
			}
		}
	}
}

// paramText returns a node's parameter as a query would write it, so that one parser serves both.
func paramText(n *node, name string) (text string) {
	switch given := n.raw(name); given.Kind() {
	case '"':
		n.required(name, &text)
	case '[':
		var list []string
		n.required(name, &list)
		text = strings.Join(list, ",")
	default:
		text = string(given)
	}
	return text
}

func (t *tableNode) bindOperand(c *compiler, name string, operand jsontext.Value) {
	defer c.within(name)()
	v := c.operand(operand, 0)
	if v.dtype == tensor.Bool || v.dtype.IsFloat() && t.op.Params.ByName[name].Operand != buffer.RealOperand {
		c.invalid("%s is %s; add a cast", operand, v.dtype)
	}
	c.check(checkScalar(string(operand), v.shape))
	t.operands = append(t.operands, namedOperand{name, v})
}

// infer checks the node as far as shapes are known, and returns its results.
func (t *tableNode) infer(c *compiler) map[string]*value {
	columns, params := t.table.Columns(), t.params
	call := buffer.Call{Op: t.op, Params: &params, In: make(buffer.Batch, len(columns)), Out: make(buffer.Batch, len(columns))}
	for column, v := range t.in {
		if v != nil {
			call.In[column] = v.array()
		}
	}
	if t.oneStream {
		call.In[buffer.StreamColumn].Shape = []int{unknown}
	}
	for _, operand := range t.operands { // known only at run time: use placeholders that pass validation
		if set := t.op.Params.ByName[operand.name].Placeholder; set != nil {
			set(&params)
		}
	}
	c.check(t.table.Infer(&call))
	results := map[string]*value{}
	t.out = make([]*value, len(columns))
	for column, out := range call.Out {
		if out.DType != 0 {
			t.out[column] = &value{out.DType, out.Shape, noRegister}
			results[columns[column].Name] = t.out[column]
		}
	}
	return results
}

func (t *tableNode) run(r *run) error {
	r.params = t.params
	for _, operand := range t.operands {
		if err := r.setParam(&t.op.Params, operand); err != nil {
			return err
		}
	}
	both := r.blankOperands(2 * len(t.in))
	in, out := both[:len(t.in)], both[len(t.in):]
	for column, v := range t.in {
		if v != nil {
			in[column] = r.registers[v.register]
		}
	}
	stream := r.stream
	if t.oneStream {
		given, err := device.Read[int64](&r.work, in[buffer.StreamColumn].Span)
		if err != nil {
			return err
		}
		stream, in[buffer.StreamColumn] = &given[0], device.Array{}
	}
	lost, err := t.lost(r)
	if err != nil {
		return err
	}
	call := buffer.Call{Op: t.op, In: in, Skip: t.skip, Lost: lost, Out: out}
	if t.groupsAreInputs {
		call.Timeline = r.timelineOf(t.table)
	}
	if err := r.callTable(t.table, call, stream); err != nil {
		return err
	}
	for column, v := range t.out {
		if !t.skip[column] {
			r.registers[v.register] = out[column]
		}
	}
	return nil
}

// setParam sets a parameter from a scalar. It goes by way of text, so that the value gets the checks of a query's.
func (r *run) setParam(set *buffer.ParamSet, operand namedOperand) error {
	array := r.registers[operand.register]
	if err := checkScalar(operand.name, array.Shape); err != nil {
		return err
	}
	if array.DType.IsFloat() {
		x, err := device.ReadAs[float64](&r.work, array, tensor.Float64)
		if err != nil {
			return err
		}
		return set.Set(&r.params, operand.name, strconv.FormatFloat(x[0], 'g', -1, max(32, 8*array.DType.Size())))
	}
	n, err := device.ReadAs[int64](&r.work, array, tensor.Int64)
	if err != nil {
		return err
	}
	return set.Set(&r.params, operand.name, strconv.FormatInt(n[0], 10))
}
