package graph

import (
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Verbs returns the operations that Program finds on a kind of thing.
func Verbs(kind Kind) (verbs []string) {
	if kind != Table {
		return map[Kind][]string{Variable: {"get", "assign"}, Graph: {"run"}}[kind]
	}
	for _, op := range buffer.Ops {
		verbs = append(verbs, op.Name)
	}
	return verbs
}

// IsList reports whether any operation has a parameter of this name that is a list.
func IsList(param string) bool {
	param, _, _ = strings.Cut(param, ".") // a mix's may end with a place
	return slices.ContainsFunc(buffer.Ops, func(op *buffer.Op) bool { return op.Params.ByName[param].IsList })
}

// route returns a program of one node on a table or variable, which so far takes and gives nothing.
func (e *Engine) route(en *entry, verb string, lock buffer.Access, right access.Right, node func(*run) error) *Program {
	p := newProgram(e, en, verb)
	p.locks, p.needs, p.steps = buffer.Locks{}.With(en.resource, lock), []need{{right, en.kind, en.name}}, []step{{run: node}}
	p.input = func(name string) (input, error) {
		return input{}, fault.Invalid.Errorf("%s: %s takes no tensor %.300q", en.label(), verb, name)
	}
	return p
}

// routes returns the programs of a table or variable, by verb.
func (e *Engine) routes(en *entry) map[string]*Program {
	switch v := en.resource.(type) {
	case *buffer.Variable:
		return e.variableRoutes(en, v)
	case *buffer.Weights:
		return e.weightsRoutes(en, v)
	}
	t, programs := en.resource.(*buffer.Table), map[string]*Program{}
	for _, op := range buffer.Ops {
		programs[op.Name] = e.tableRoute(en, t, op)
	}
	return programs
}

// tableRoute has a register for each column that may come in, then one for each that may go out.
func (e *Engine) tableRoute(en *entry, t *buffer.Table, op *buffer.Op) *Program {
	columns := t.Columns()
	p := e.route(en, op.Name, op.Access, op.Right, func(r *run) error {
		in, out := r.registers[:len(columns)], r.registers[len(columns):]
		clear(out)
		call := buffer.Call{
			Op: op, In: in, Skip: r.omit, Lost: r.lostIDs(t), Timeline: r.timelineOf(t), Out: out,
			Into: r.destination(), IDsOnHost: r.idsOnHost, ReplyBytes: e.limits.ReplyBytes,
		}
		return r.callTable(t, call, r.stream)
	})
	p.addTableOp(en, op)
	p.registers, p.params, p.ownKept, p.isAppend = make([]device.Array, 2*len(columns)), op.Params, true, op == buffer.Append
	if p.movesRows = op.IsNode(); p.movesRows {
		for i, column := range columns {
			p.outputs = append(p.outputs, output{name: column.Name, register: len(columns) + i, about: column.Of})
		}
	}
	if p.isAppend {
		p.declareFields(en.table)
	}
	p.input = func(name string) (input, error) {
		column, err := t.Input(op, name)
		return input{column, columns[column].DType, t.ReadsOnHost(column), t.Follows(column), t.NormalizesBools(column)}, err
	}
	p.specs = func() map[string]tensor.Spec {
		specs := map[string]tensor.Spec{}
		for _, column := range columns {
			if _, err := t.Input(op, column.Name); err == nil {
				specs[column.Name] = column.Spec
			}
		}
		return specs
	}
	if withInputs := op.WithInputs(); withInputs != op { // checkDraws sees to the right that this needs
		locks := buffer.Locks{}.With(t, withInputs.Access)
		p.bound = func(r *run) error {
			if buffer.Batch(r.registers).Any() {
				r.locks = locks
			}
			return nil
		}
	}
	return p
}

// integers returns an int64 array on the host, filled with one value.
func (r *run) integers(shape []int, value int64) (device.Array, error) {
	a, err := r.work.Array(nil, tensor.Int64, shape)
	elements := elem.View[int64](a.Host)
	for i := range elements {
		elements[i] = value
	}
	return a, err
}
