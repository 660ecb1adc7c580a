package graph

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// graphInputs are the declared inputs of a graph, all of which a run must give.
type graphInputs struct {
	label  string
	names  []string
	values map[string]*value
}

// declareInputs checks a graph's inputs, and gives each a register.
func (c *compiler) declareInputs(specs map[string]tensor.Spec) {
	g := &graphInputs{label: c.program.label, names: slices.Sorted(maps.Keys(specs)), values: c.inputs}
	if len(specs) > c.limits.Fields {
		c.check(fault.TooLarge.Errorf("%d inputs, and the limit is %d", len(specs), c.limits.Fields))
		return
	}
	for _, name := range g.names {
		spec, what := specs[name], fmt.Sprintf("input %q", name)
		c.check(schema.CheckTensorName("input", name))
		if spec.DType == 0 {
			c.invalid(`%s: "dtype" is missing`, what)
		}
		c.checkRank(what, spec.Shape)
		if slices.ContainsFunc(spec.Shape, func(length int) bool { return length < unknown }) {
			c.invalid("%s has shape %v, want lengths of 0 or more, or -1 for any", what, spec.Shape)
		}
		if _, err := knownElements(spec.Shape); err != nil {
			c.check(fault.TooLarge.Errorf("%s: %w", what, err))
		}
		c.inputs[name] = c.newValue(spec.DType, spec.Shape)
	}
	c.program.input, c.program.bound = g.find, g.check
	c.program.specs = func() map[string]tensor.Spec { return specs }
	c.program.required = slices.DeleteFunc(slices.Clone(g.names), func(name string) bool { return name == "_stream" })
}

func (g *graphInputs) find(name string) (input, error) {
	v := g.values[name]
	if v == nil {
		return input{}, fault.Invalid.Errorf("%s has no input %.300q; its inputs are: %s", g.label, name, listKeys(g.values))
	}
	return input{register: v.register, dtype: v.dtype}, nil
}

func (g *graphInputs) check(r *run) error {
	rows, counted, lacksStream := 1, false, false
	for _, name := range g.names {
		v := g.values[name]
		given := &r.registers[v.register]
		switch {
		case given.DType == 0 && name == "_stream" && r.stream != nil && v.dtype == tensor.Int64 && len(v.shape) <= 1:
			lacksStream = true
			continue
		case given.DType == 0:
			return fault.Invalid.Errorf("%s: input %q is missing", g.label, name)
		case !conform(given, v.shape):
			return fault.Invalid.Errorf("%s: input %q has shape %v, want %v", g.label, name, given.Shape, v.shape)
		}
		if len(v.shape) > 0 && v.shape[0] == unknown && !counted {
			// A ragged input's first axis counts steps, so where there is a _length, only that counts rows.
			rows, counted = given.Shape[0], strings.HasPrefix(name, tensor.LengthName(""))
		}
	}
	if !lacksStream {
		return nil
	}
	v := g.values["_stream"]
	shape := slices.Clone(v.shape)
	if len(shape) == 1 && shape[0] == unknown {
		shape[0] = rows
	}
	stream, err := r.integers(shape, *r.stream)
	r.registers[v.register] = stream
	return err
}

// conform reports whether a tensor has a declared shape. Like a table, a graph whose first axis may vary
// also takes one row without that axis, and an empty JSON list for no rows.
func conform(given *device.Array, declared []int) bool {
	switch {
	case compatible(given.Shape, declared):
	case len(declared) == 0 || declared[0] != unknown:
		return false
	case slices.Equal(given.Shape, []int{0}):
		given.Shape = zeroUnknown(declared)
	case compatible(given.Shape, declared[1:]):
		given.Shape = slices.Concat([]int{1}, given.Shape)
	default:
		return false
	}
	return true
}
