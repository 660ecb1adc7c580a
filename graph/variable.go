package graph

import (
	"slices"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// The registers of a variable's routes.
const (
	valueRegister = iota
	oldRegister
	versionRegister
)

func (e *Engine) variableRoutes(en *entry, v *buffer.Variable) map[string]*Program {
	get := e.route(en, "get", buffer.Read, access.Read, func(r *run) (err error) {
		if err := r.checkAfter(v, r.tx.Version(v)); err != nil {
			return err
		}
		r.registers[valueRegister] = r.tx.Value(v)
		r.registers[versionRegister], err = r.integers(nil, r.tx.Version(v))
		return err
	})
	get.params, get.registers = buffer.VersionParams("after", -1), make([]device.Array, 3)
	get.outputs = []output{{name: "value", register: valueRegister}, {name: "_version", register: versionRegister}}

	assign := e.route(en, "assign", buffer.Write, access.Change, func(r *run) (err error) {
		if r.params.Version >= 0 {
			if err := r.checkIfVersion(v, r.tx.Version(v)); err != nil {
				return err
			}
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
	return map[string]*Program{"get": get, "assign": assign,
		Fetch:   e.refusingRoute(en, Fetch, access.Read, "holds one tensor and not weights, so GET it"),
		Publish: e.refusingRoute(en, Publish, access.Change, "holds one tensor and not weights, so use assign")}
}

// refusingRoute is a verb that only the other kind of variable has. A restore may put either kind in the other's place.
func (e *Engine) refusingRoute(en *entry, verb string, right access.Right, reason string) *Program {
	refusal := fault.Invalid.Errorf("%s %s", en.label(), reason)
	p := e.route(en, verb, buffer.Read, right, nil)
	p.input = func(string) (input, error) { return input{}, refusal }
	p.bound = func(*run) error { return refusal }
	return p
}

// checkAfter makes a request wait for a version above its parameter after, unless a rewind has lost that one.
func (r *run) checkAfter(v buffer.Resource, version int64) error {
	if after := int64(r.params.Version); version <= after && after < r.lostFrom(v) {
		return fault.NotReady.Errorf("%s is at version %d, not after %d", v.Label(), version, after)
	}
	return nil
}

// checkIfVersion refuses a request unless the version is its parameter if_version.
func (r *run) checkIfVersion(v buffer.Resource, version int64) error {
	switch want := int64(r.params.Version); {
	case version != want:
		return fault.Aborted.Errorf("%s is at version %d, not %d", v.Label(), version, want)
	case want >= r.lostFrom(v):
		return fault.Aborted.Errorf("%s has lost the version %d that was read, as by a restored backup; read it again", v.Label(), want)
	}
	return nil
}
