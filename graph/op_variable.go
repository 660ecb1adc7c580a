package graph

import (
	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

func compileRead(c *compiler, n *node) compiled {
	en := c.resource(n, Variable, buffer.Read, access.Read)
	if en == nil {
		return compiled{}
	}
	if w, isWeights := en.resource.(*buffer.Weights); isWeights {
		return compileReadWeights(w)
	}
	v := en.resource.(*buffer.Variable)
	out, version := c.newValue(v.Spec().DType, v.Spec().Shape), &value{tensor.Int64, nil, noRegister}
	return compiled{symbol{out, map[string]*value{"_version": version}}, func(r *run) error {
		r.registers[out.register] = r.tx.Value(v)
		return r.giveVersion(r.tx.Version(v), version)
	}}
}

// compileReadWeights gives only the version, since weights may be larger than any run's working memory.
func compileReadWeights(w *buffer.Weights) compiled {
	version := &value{tensor.Int64, nil, noRegister}
	return compiled{symbol{results: map[string]*value{"_version": version}}, func(r *run) error {
		return r.giveVersion(r.tx.WeightsVersion(w), version)
	}}
}

// giveVersion sets a node's _version, if anything uses it.
func (r *run) giveVersion(version int64, to *value) (err error) {
	if to.register != noRegister {
		r.registers[to.register], err = r.integers(nil, version)
	}
	return err
}

func compileAssign(c *compiler, n *node) compiled {
	en := c.resource(n, Variable, buffer.Write, access.Change)
	if en == nil {
		return compiled{}
	}
	v, isOneTensor := en.resource.(*buffer.Variable)
	if !isOneTensor {
		c.invalid("%s holds weights, which only publish can change", en.label())
		return compiled{}
	}
	c.program.addWrite(en)
	spec, adds := v.Spec(), n.op == "assign_add"
	x := c.operand(n.operands(1)[0], spec.DType)
	if adds {
		c.check(numbers.check(n.op, spec.DType))
	}
	c.check(checkAssigned(&c.work, x.shape, spec.Shape, adds))
	old, next, version := c.newValue(spec.DType, spec.Shape), c.newValue(spec.DType, spec.Shape), &value{tensor.Int64, nil, noRegister}
	c.lineages[next] = lineage{from: []*value{x}, computed: adds}
	add := elementwise(device.Add, spec.DType)
	return compiled{symbol{results: map[string]*value{"old": old, "new": next, "_version": version}}, func(r *run) (err error) {
		was, now := r.tx.Value(v), r.registers[x.register]
		if err := checkAssigned(&r.work, now.Shape, spec.Shape, adds); err != nil {
			return err
		}
		if adds {
			r.operands = append(r.operands[:0], was, now)
			if now, err = r.launch(&add, r.operands); err != nil {
				return err
			}
		}
		if err := r.tx.Assign(v, now.Span); err != nil {
			return err
		}
		r.registers[old.register], r.registers[next.register] = was, now
		return r.giveVersion(r.tx.Version(v), version)
	}}
}

// checkAssigned checks that a value has a variable's shape or, if it is to be added, broadcasts to it.
func checkAssigned(work *device.Work, given, shape []int, adds bool) error {
	fits := compatible(given, shape)
	if adds {
		sum, err := broadcast(work, given, shape)
		fits = err == nil && compatible(sum, shape)
	}
	if !fits {
		return fault.Invalid.Errorf("the value has shape %v, and the variable has %v", given, shape)
	}
	return nil
}
