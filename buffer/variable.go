package buffer

import (
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Variable is one tensor with a version, which counts the committed transactions that assigned it.
type Variable struct {
	resource
	spec    tensor.Spec
	value   *state.Column
	version *state.Value[int64]
	// assigned is the value that the transaction holding the lock will write, if it has changed the version.
	assigned device.Span
}

// valueColumn is the name under which a variable is stored, in its only slot.
const valueColumn = "value"

var onlySlot = []int32{0}

// NewVariable reserves a variable of zeros.
func NewVariable(home Home, spec tensor.Spec) (*Variable, error) {
	v := &Variable{spec: spec}
	v.init("variable", home, 1)
	size, _ := spec.Size()
	v.version = state.NewCount[int64](v.state, 0)
	v.value = state.NewColumn(state.NewDomain(v.state, 1, func() (first, count int) { return 0, 1 }), valueColumn, size)
	return v, v.reserve()
}

// Spec returns the variable's dtype and shape.
func (v *Variable) Spec() tensor.Spec { return v.spec }

// Version returns the version of the value that Value gives.
func (tx *Tx) Version(v *Variable) int64 { return v.version.Get() }

// Value returns a variable's value. Unless the transaction has assigned it, that is the variable's own
// memory, which the caller must Detach before keeping it past Prepare.
func (tx *Tx) Value(v *Variable) device.Array {
	value := device.Array{DType: v.spec.DType, Shape: v.spec.Shape, Span: v.assigned}
	if !v.state.Changed() {
		value.Span = tx.Lend(v.value)
	}
	return value
}

// Assign sets a variable to a value of its dtype and shape. Only the transaction's last value is written, by Prepare.
func (tx *Tx) Assign(v *Variable, value device.Span) (err error) {
	if v.assigned, err = tx.Detach(value); err == nil && !v.state.Changed() {
		v.timelines.advance()
		v.version.Set(v.version.Get() + 1)
		tx.assigned = append(tx.assigned, v)
	}
	return err
}

// Assigned appends to live the values that the transaction is going to write, which must not be recycled.
func (tx *Tx) Assigned(live []device.Array) []device.Array {
	for _, v := range tx.assigned {
		live = append(live, tx.Value(v))
	}
	return live
}

// Initial returns the change that gives a new variable its first value.
func (v *Variable) Initial(value []byte) effect.Change {
	write := effect.Write{Slots: onlySlot, Columns: []effect.Column{{Name: valueColumn, Data: value}}}
	return effect.Change{Epoch: v.Epoch(), Counters: []uint64{0}, Writes: []effect.Write{write}}
}

// Replay implements Resource.
func (v *Variable) Replay(work *device.Work, change effect.Change) error {
	if len(change.Counters) != 1 || overcounted(change.Counters) {
		return v.wrap(fault.Malformed.Errorf("the counters are %v, want a version", change.Counters))
	}
	return v.wrap(v.state.Replay(work, change))
}

// Resume ends a replay.
func (v *Variable) Resume() error {
	return v.state.Untracked(func() error {
		v.timelines.resume(v.version.Get() + 1)
		return nil
	})
}

// Check implements Resource.
func (v *Variable) Check() error { return v.wrap(v.state.Check()) }

func (*Variable) blocksWriters() bool { return false }
