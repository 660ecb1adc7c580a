package graph

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// callTable is a table's operation, for a route and a node alike. stream, unless nil, stands in for a missing _stream.
func (r *run) callTable(t *buffer.Table, call buffer.Call, stream *int64) (err error) {
	if in := call.In; stream != nil && call.Op == buffer.Append && in.Any() && !in.Has(buffer.StreamColumn) {
		if in[buffer.StreamColumn], err = r.integers(r.work.Shape(nil, t.Rows(in)), *stream); err != nil {
			return err
		}
	}
	r.call, r.call.Params = call, &r.params
	return r.tx.Do(t, &r.call)
}

func compileSize(c *compiler, n *node) (compiled, error) {
	en, err := c.resource(n, Table, buffer.Read, access.Describe)
	if err != nil {
		return compiled{}, err
	}
	t := en.resource.(*buffer.Table)
	return c.computed(tensor.Int64, nil, func(r *run) (device.Array, error) { return r.integers(nil, int64(r.tx.Size(t))) })
}

// tableNode is a compiled operation on a table.
type tableNode struct {
	table    *buffer.Table
	op       *buffer.Op
	in, out  []*value // by column; nil where there is none
	skip     []bool   // the results that nothing uses, which are not gathered
	params   buffer.Params
	operands []namedOperand // the parameters that only a run knows
	// oneStream says that _stream is a scalar, which serves all the rows.
	oneStream bool
}

type namedOperand struct {
	name string
	*value
}

func compileTableOp(c *compiler, n *node, op *buffer.Op) (compiled, error) {
	var operands map[string]jsontext.Value
	if err := n.optional("in", &operands); err != nil {
		return compiled{}, err
	}
	needs := op
	if len(operands) > 0 {
		needs = op.WithInputs()
	} else if op.NeedsInputs() {
		return compiled{}, fault.Invalid.Errorf(`"in" is missing or empty`)
	}
	en, err := c.resource(n, Table, needs.Access, needs.Right)
	if err != nil {
		return compiled{}, err
	}
	var stream string // stays empty unless the operand is a name
	_ = schema.Decode(operands["_stream"], &stream)
	c.program.addTableOp(en, op, stream != "_stream")
	t := &tableNode{table: en.resource.(*buffer.Table), op: op}
	if err := t.bindInputs(c, operands); err != nil {
		return compiled{}, err
	}
	if err := t.bindParams(c, n); err != nil {
		return compiled{}, err
	}
	results, err := t.infer()
	if err != nil {
		return compiled{}, err
	}
	c.finish = append(c.finish, func() {
		for _, v := range t.out {
			t.skip = append(t.skip, v == nil || v.register == noRegister)
		}
	})
	return compiled{symbol{results: results}, t.run}, nil
}

func (t *tableNode) bindInputs(c *compiler, operands map[string]jsontext.Value) error {
	columns := t.table.Columns()
	t.in = make([]*value, len(columns))
	c.budget.held += columnCost * len(columns)
	for _, name := range slices.Sorted(maps.Keys(operands)) {
		column, err := t.table.Input(t.op, name)
		if err != nil {
			return err
		}
		if t.in[column], err = c.operand(operands[name], columns[column].DType); err != nil {
			return fmt.Errorf("%q: %w", name, err)
		}
	}
	stream := t.in[buffer.StreamColumn]
	t.oneStream = stream != nil && len(stream.shape) == 0
	return nil
}

func (t *tableNode) bindParams(c *compiler, n *node) error {
	set := &t.op.Params
	t.params = set.Defaults
	if set.Required != "" && n.raw(set.Required) == nil {
		return fault.Invalid.Errorf("%q is missing", set.Required)
	}
	if err := set.CheckNeeds(func(name string) bool { return n.raw(name) != nil }); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(set.ByName)) {
		given := n.raw(name)
		if given == nil {
			continue
		}
		if set.ByName[name].Operand != buffer.NoOperand && given.Kind() == '"' {
			if err := t.bindOperand(c, name, given); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			continue
		}
		text, err := paramText(n, name)
		if err != nil {
			return err
		}
		before := t.params
		if err := set.Set(&t.params, name, text); err != nil {
			return err
		}
		if name != set.Required && reflect.DeepEqual(before, t.params) { // it only spells out the default
			delete(n.keys, name)
		}
	}
	return nil
}

// paramText spells a node's parameter as a query would.
func paramText(n *node, name string) (text string, err error) {
	switch given := n.raw(name); given.Kind() {
	case '"':
		err = n.required(name, &text)
	case '[':
		var list []string
		err = n.required(name, &list)
		text = strings.Join(list, ",")
	default:
		text = string(given)
	}
	return text, err
}

func (t *tableNode) bindOperand(c *compiler, name string, operand jsontext.Value) error {
	v, err := c.operand(operand, 0)
	if err != nil {
		return err
	}
	if v.dtype == tensor.Bool || v.dtype.IsFloat() && t.op.Params.ByName[name].Operand != buffer.RealOperand {
		return fault.Invalid.Errorf("%s is %s; add a cast", operand, v.dtype)
	}
	t.operands = append(t.operands, namedOperand{name, v})
	return checkScalar(string(operand), v.shape)
}

// infer checks the node as far as shapes are known, and returns its results.
func (t *tableNode) infer() (map[string]*value, error) {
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
		if placeholder := t.op.Params.ByName[operand.name].Placeholder; placeholder != nil {
			placeholder(&params)
		}
	}
	if err := t.table.Infer(&call); err != nil {
		return nil, err
	}
	results := map[string]*value{}
	t.out = make([]*value, len(columns))
	for column, out := range call.Out {
		if out.DType != 0 {
			t.out[column] = &value{out.DType, out.Shape, noRegister}
			results[columns[column].Name] = t.out[column]
		}
	}
	return results, nil
}

func (t *tableNode) run(r *run) error {
	r.params = t.params
	for _, operand := range t.operands {
		if err := r.setParam(&t.op.Params, operand); err != nil {
			return err
		}
	}
	r.operands = slices.Grow(r.operands[:0], 2*len(t.in))[:2*len(t.in)]
	clear(r.operands)
	in, out := r.operands[:len(t.in)], r.operands[len(t.in):]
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
	if err := r.callTable(t.table, buffer.Call{Op: t.op, In: in, Skip: t.skip, Out: out}, stream); err != nil {
		return err
	}
	for column, v := range t.out {
		if !t.skip[column] {
			r.registers[v.register] = out[column]
		}
	}
	return nil
}

// setParam reads a scalar as the text that a query would hold, so that both meet the same checks.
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
