package graph

import (
	"slices"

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
	t, isTable := en.resource.(*buffer.Table)
	if !isTable {
		return e.variableRoutes(en, en.resource.(*buffer.Variable))
	}
	programs := map[string]*Program{}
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
		call := buffer.Call{Op: op, In: in, Skip: r.omit, Lost: r.lostIDs(t), Out: out, Into: r.destination(), IDsOnHost: r.idsOnHost, ReplyBytes: e.limits.ReplyBytes}
		return r.callTable(t, call, r.stream)
	})
	p.addTableOp(en, op)
	p.registers, p.params, p.ownKept, p.isAppend = make([]device.Array, 2*len(columns)), op.Params, true, op == buffer.Append
	if p.movesRows = op.IsNode(); p.movesRows {
		for i, column := range columns {
			p.outputs = append(p.outputs, output{name: column.Name, register: len(columns) + i})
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

// The registers of a variable's routes.
const (
	valueRegister = iota
	oldRegister
	versionRegister
)

func (e *Engine) variableRoutes(en *entry, v *buffer.Variable) map[string]*Program {
	get := e.route(en, "get", buffer.Read, access.Read, func(r *run) (err error) {
		if version := r.tx.Version(v); version <= int64(r.params.Version) && int64(r.params.Version) < r.lostFrom(v) {
			return fault.NotReady.Errorf("%s is at version %d, not after %d", en.label(), version, r.params.Version)
		}
		r.registers[valueRegister] = r.tx.Value(v)
		r.registers[versionRegister], err = r.integers(nil, r.tx.Version(v))
		return err
	})
	get.params, get.registers = buffer.VersionParams("after", -1), make([]device.Array, 3)
	get.outputs = []output{{name: "value", register: valueRegister}, {name: "_version", register: versionRegister}}

	assign := e.route(en, "assign", buffer.Write, access.Change, func(r *run) (err error) {
		if version, want := r.tx.Version(v), int64(r.params.Version); want >= 0 && version != want {
			return fault.Aborted.Errorf("%s is at version %d, not %d", en.label(), version, want)
		} else if want >= r.lostFrom(v) {
			return fault.Aborted.Errorf("%s has lost the version %d that was read, as by a restored backup; read it again", en.label(), want)
		}
		r.registers[oldRegister] = r.tx.Value(v)
		if err := r.tx.Assign(v, r.registers[valueRegister].Span); err != nil {
			return err
		}
		r.registers[versionRegister], err = r.integers(nil, r.tx.Version(v))
		return err
	})
	assign.params, assign.registers = buffer.VersionParams("if_version", 0), get.registers
	assign.outputs = []output{{name: "old", register: oldRegister}, {name: "new", register: valueRegister}, get.outputs[1]}
	assign.input = func(name string) (input, error) {
		if name != "value" {
			return input{}, fault.Invalid.Errorf(`%s: assign takes the tensor "value", not %.300q`, en.label(), name)
		}
		return input{register: valueRegister, dtype: v.Spec().DType}, nil
	}
	assign.bound = func(r *run) error {
		switch value := r.registers[valueRegister]; {
		case value.DType == 0:
			return fault.Invalid.Errorf(`%s: "value" is missing`, en.label())
		case !slices.Equal(value.Shape, v.Spec().Shape):
			return fault.Invalid.Errorf(`%s: "value" has shape %v, want %v`, en.label(), value.Shape, v.Spec().Shape)
		}
		return nil
	}
	return map[string]*Program{"get": get, "assign": assign}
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
