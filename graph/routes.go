package graph

import (
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// route returns a program of one node on a table or variable, which so far takes and gives nothing.
func (e *Engine) route(en *entry, resource buffer.Resource, verb string, access buffer.Access, node func(*run) error) *Program {
	return &Program{
		engine: e, label: en.label(), verb: verb, epoch: en.epoch,
		locks: buffer.Locks{}.With(resource, access),
		needs: []need{needOf(en.kind, en.name, verb, access)},
		steps: []step{{run: node}},
		input: func(name string) (input, error) {
			return input{}, fault.Invalid.Errorf("%s: %s takes no tensor %.300q", en.label(), verb, name)
		},
	}
}

var tableAccess = map[buffer.Op]buffer.Access{
	buffer.Append: buffer.Write, buffer.Update: buffer.Write, buffer.Sample: buffer.Draws, buffer.Get: buffer.Read, buffer.Scan: buffer.Read,
}

func (e *Engine) tablePrograms(en *entry, t *buffer.Table) map[string]*Program {
	programs := map[string]*Program{"clear": e.route(en, t, "clear", buffer.Write, func(r *run) error {
		r.tx.Clear(t)
		return nil
	})}
	for op := range tableAccess {
		programs[string(op)] = e.tableRoute(en, t, op)
	}
	return programs
}

// tableRoute has a register for each column that may come in, then one for each that may go out.
func (e *Engine) tableRoute(en *entry, t *buffer.Table, op buffer.Op) *Program {
	columns := t.Columns()
	p := e.route(en, t, string(op), tableAccess[op], func(r *run) error {
		out := r.registers[len(columns):]
		clear(out)
		return r.callTable(t, op, &r.params, r.registers[:len(columns)], out, r.omit, r.destination())
	})
	p.table, p.registers = en, make([]device.Array, 2*len(columns))
	p.params, p.ownKept, p.isAppend = tableParams[op], true, op == buffer.Append
	for i, column := range columns {
		p.outputs = append(p.outputs, output{name: column.Name, register: len(columns) + i})
	}
	p.input = func(name string) (input, error) {
		column, err := t.Input(op, name)
		return input{column, columns[column].DType, t.ReadsOnHost(column)}, err
	}
	switch op {
	case buffer.Append:
		p.appendsTo = []*buffer.Table{t}
	case buffer.Sample:
		writing := buffer.Locks{}.With(t, buffer.Write)
		p.bound = func(r *run) error {
			if buffer.Batch(r.registers).Any() {
				r.locks = writing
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

func (e *Engine) variablePrograms(en *entry, v *buffer.Variable) map[string]*Program {
	get := e.route(en, v, "get", buffer.Read, func(r *run) (err error) {
		if version := r.tx.Version(v); version <= r.params.version {
			return fault.NotReady.Errorf("%s is at version %d, not after %d", en.label(), version, r.params.version)
		}
		r.registers[valueRegister] = r.tx.Value(v)
		r.registers[versionRegister], err = r.integers(nil, r.tx.Version(v))
		return err
	})
	get.params, get.registers = versionParams("after", -1), make([]device.Array, 3)
	get.outputs = []output{{name: "value", register: valueRegister}, {name: "_version", register: versionRegister}}

	assign := e.route(en, v, "assign", buffer.Write, func(r *run) (err error) {
		if version, want := r.tx.Version(v), r.params.version; want >= 0 && version != want {
			return fault.Aborted.Errorf("%s is at version %d, not %d", en.label(), version, want)
		}
		r.registers[oldRegister] = r.tx.Value(v)
		if err := r.tx.Assign(v, r.registers[valueRegister].Span); err != nil {
			return err
		}
		r.registers[versionRegister], err = r.integers(nil, r.tx.Version(v))
		return err
	})
	assign.params, assign.registers = versionParams("if_version", 0), get.registers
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

// integers returns an int64 array on the host. One value fills it all.
func (r *run) integers(shape []int, values ...int64) (device.Array, error) {
	a, err := r.work.Array(nil, tensor.Int64, shape)
	into := elem.View[int64](a.Host)
	for i := range into {
		into[i] = values[min(i, len(values)-1)]
	}
	return a, err
}
