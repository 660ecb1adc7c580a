package graph

import (
	"fmt"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// value is what the compiler knows of a tensor. Its dtype and rank are always known, but a length may be unknown.
type value struct {
	dtype    tensor.DType
	shape    []int
	register int
}

// noRegister is the register of a named result, such as "batch.obs", until an operand refers to it.
// A run does not compute the results that stay so, which saves gathering the fields that a graph ignores.
const noRegister = -1

func (v *value) spec() tensor.Spec   { return tensor.Spec{DType: v.dtype, Shape: v.shape} }
func (v *value) array() device.Array { return device.Array{DType: v.dtype, Shape: v.shape} }

// placeholder is the value of whatever could not be compiled.
func placeholder() *value { return &value{register: noRegister} }

// symbol is what a node's id refers to: a value, written "id", and named results, written "id.name".
// A node may lack either.
type symbol struct {
	value   *value
	results map[string]*value
}

func (c *compiler) newValue(dtype tensor.DType, shape []int) *value {
	return c.use(&value{dtype, shape, noRegister})
}

// use gives a value a register, if it has none. Registers are never shared between values.
func (c *compiler) use(v *value) *value {
	if v.register == noRegister {
		v.register, c.budget.held = len(c.program.registers), c.budget.held+registerCost
		c.program.registers = append(c.program.registers, device.Array{})
	}
	return v
}

// constant parses a literal into a register that every run starts with.
func (c *compiler) constant(text jsontext.Value, dtype tensor.DType) *value {
	if c.err != nil {
		return placeholder()
	}
	t, err := tensor.ParseLiteral("literal", text, dtype)
	if err != nil {
		c.invalid("%s", err.Error())
	}
	c.checkRank("a literal", t.Shape)
	v := c.newValue(t.DType, t.Shape)
	c.program.registers[v.register] = device.Array{DType: t.DType, Shape: t.Shape, Span: device.HostSpan(t.Data)}
	c.budget.held += cap(t.Data)
	c.check(c.budget.check())
	return v
}

// reference returns the value that an operand names. It returns nil for a literal, and after a mistake.
func (c *compiler) reference(operand jsontext.Value) *value {
	if operand.Kind() != '"' || c.err != nil {
		return nil
	}
	var name string
	c.check(schema.Decode(operand, &name))
	if v := c.inputs[name]; v != nil { // before the dot is looked for, since an input's name may have one
		return v
	}
	id, result, dotted := strings.Cut(name, ".")
	switch s := c.scope.find(id); {
	case s == nil && (name == "NaN" || name == "Infinity" || name == "-Infinity"): // literals that JSON must quote
	case s == nil:
		c.invalid("%.300q is neither an input nor an earlier node", name)
	case !dotted && s.value != nil:
		return s.value
	case dotted && s.results[result] != nil:
		return c.use(s.results[result])
	case !dotted:
		c.invalid("%q is not one value; write %s.RESULT, where its results are: %s", id, id, listKeys(s.results))
	default:
		c.invalid("%q has no result %.300q; its results are: %s", id, result, listKeys(s.results))
	}
	return nil
}

// operand returns an operand's value, which must have dtype. A dtype of 0 accepts any, and a literal
// is then int64, float32 or bool, as it is written.
func (c *compiler) operand(operand jsontext.Value, dtype tensor.DType) *value {
	v := c.reference(operand)
	if v == nil {
		return c.constant(operand, dtype)
	}
	if dtype != 0 && v.dtype != dtype {
		c.invalid("%s is %s where %s is needed; add a cast", operand, v.dtype, dtype)
	}
	return v
}

// operandAt is operand for one that a message must name by its place.
func (c *compiler) operandAt(place string, operand jsontext.Value, dtype tensor.DType) *value {
	defer c.within(place)()
	return c.operand(operand, dtype)
}

// commonDType infers the dtype that several operands must share. It is that of the first operand
// that names a value. If all are literals, it is the widest of theirs.
type commonDType struct {
	dtype tensor.DType
	fixed bool // by an operand that names a value
}

func (d *commonDType) add(c *compiler, operand jsontext.Value) {
	switch v := c.reference(operand); {
	case d.fixed || c.err != nil:
	case v != nil:
		d.dtype, d.fixed = v.dtype, true
	default:
		// The error can wait: a literal that fails here, such as a uint64 above int64's range, may parse with the final dtype.
		literal, _ := tensor.ParseLiteral("literal", operand, 0)
		d.dtype = max(d.dtype, literal.DType)
	}
}

// operands returns the values of operands that must share a dtype.
func (c *compiler) operands(list []jsontext.Value) []*value {
	var common commonDType
	for _, operand := range list {
		common.add(c, operand)
	}
	values := make([]*value, len(list))
	for i, operand := range list {
		values[i] = c.operand(operand, common.dtype)
	}
	return values
}

// in returns the values of a node's "in", which must share a dtype.
func (c *compiler) in(n *node, count int) []*value { return c.operands(n.operands(count)) }

// output resolves one of a block's outputs, in the block's scope. See operand for dtype.
func (b *block) output(name string, dtype tensor.DType) *value {
	c := b.compiler
	defer b.enter()()
	c.check(schema.CheckTensorName("output", name))
	if b.outputs[name] == nil {
		c.invalid("the output %q is missing", name)
	}
	return c.operandAt(fmt.Sprintf("output %q", name), b.outputs[name], dtype)
}

// addOutput makes one of a block's outputs count towards a common dtype.
func (d *commonDType) addOutput(b *block, name string) {
	defer b.enter()()
	defer b.compiler.within(fmt.Sprintf("output %q", name))()
	d.add(b.compiler, b.outputs[name])
}
